"""Accelerate's two wrappers around a loader, made to hold Stoker's and to resume in mid-epoch."""

import contextlib
import enum
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict, cast

import accelerate
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import recursively_apply
from torch.utils.data import IterableDataset

from stoker._types import Batch
from stoker.integrations import resume_points, versions
from stoker.integrations.accelerate.read_ahead import ReadAhead, ReadAheadState
from stoker.loader import extension

OLDEST = "1.2"

versions.require_release(accelerate, OLDEST)


def adopt(
    wrapper: DataLoaderShard | DataLoaderDispatcher,
    options: Mapping[str, Any],
    device: torch.device,
) -> None:
    """Puts Stoker's loader into a wrapper that Accelerate has prepared, and makes it resumable."""
    if type(wrapper) in (_Shard, _Dispatcher):
        return
    if (kind := _OURS.get(type(wrapper))) is None:
        raise TypeError(
            "Stoker's adapter needs the DataLoaderShard or DataLoaderDispatcher that Accelerate's "
            f"prepare makes, and this is a {type(wrapper).__name__}. Pass it through prepare."
        )
    versions.require_names(accelerate, wrapper, *kind._needed)
    original = wrapper.base_dataloader
    base = ReadAhead(original.dataset, num_workers=original.num_workers, **options)
    vars(base).update({name: v for name, v in vars(original).items() if name != "num_workers"})
    is_tensor_parallel = getattr(wrapper, "submesh_tp", None)
    if kind is _Dispatcher and not (wrapper.split_batches or is_tensor_parallel):
        base.stride = wrapper.state.num_processes
    vars(wrapper).update(base_dataloader=base, use_stateful_dataloader=False, _model_device=device)
    # The wrappers hide `__class__` behind a property.
    vars(object)["__class__"].__set__(wrapper, kind)


# "pass" cannot be a field's name.
_SavedPass = TypedDict("_SavedPass", {"pass": str})


class WrapperState(ReadAheadState, _SavedPass, total=False):
    """What a `Resumable` saves. "pass" is the value of its `IterationState`."""

    format_version: int
    #: Accelerate's number of the epoch.
    iteration: int
    #: Whether Accelerate held batches that it had read ahead.
    is_ahead: bool
    #: For a dispatcher, the tensors with which it pads a short last batch.
    filling: list[torch.Tensor] | None


class IterationState(enum.Enum):
    """The state of the latest pass over a loader. The values are stored in checkpoints."""

    OVER = "over"
    RUNNING = "running"
    #: By a `break` or an exception. It is over once another loader delivers a batch.
    LEFT = "left"


class Resumable:
    """A mixin for Accelerate's wrappers, which saves the position in a pass and goes on from it."""

    #: What the adapter reads, sets or overrides in Accelerate's wrapper.
    _needed: tuple[str, ...] = (
        "_update_state_dict",
        "base_dataloader",
        "end_of_dataloader",
        "iteration",
        "set_epoch",
    )

    base_dataloader: ReadAhead
    iteration: int
    end_of_dataloader: bool
    _model_device: torch.device
    #: The loaders that were prepared with this one.
    _prepared_together: Sequence[object] = ()
    _iteration_state = IterationState.OVER
    #: Whether the latest pass is a loaded one, and the next is the rest of it.
    _goes_on = False
    #: Whether the next `set_epoch` is the one with which Accelerate begins each pass.
    _is_beginning = False
    #: Counts the passes, since an old one's generator may be closed during a new one.
    _passes = 0

    @property
    def is_open(self) -> bool:
        """Whether the latest pass is still running, or was left and may go on."""
        return self._iteration_state is not IterationState.OVER

    def __iter__(self) -> Iterator[Batch]:
        goes_on = self._goes_on
        is_over = goes_on and self.end_of_dataloader
        self.base_dataloader.catch_up(goes_on=goes_on and not is_over)
        if is_over:
            self._end_pass()
            self.iteration += 1
            return
        # Loaders that were left together, as under `zip`, go on together.
        keeps_others_open = goes_on and self._iteration_state is IterationState.LEFT
        self._iteration_state = IterationState.RUNNING
        self._is_beginning = True
        self._passes += 1
        number = self._passes
        ending = IterationState.LEFT
        held = []
        is_first = True
        try:
            for batch in self._batches(goes_on=goes_on):
                if is_first:
                    self._check_read_ahead()
                    is_first = False
                for other in () if keeps_others_open else self._prepared_together:
                    if (
                        isinstance(other, Resumable)
                        and other._iteration_state is IterationState.LEFT
                    ):
                        other._end_pass()
                held.append(batch)
                keeps_others_open = False
                del batch  # With no name for it here, its memory is free when the user's is.
                yield held.pop()
            ending = IterationState.OVER
        finally:
            if number == self._passes and self._iteration_state is IterationState.RUNNING:
                self._iteration_state = ending

    def _check_read_ahead(self) -> None:
        """Raises unless Accelerate has read exactly one step ahead, which a state relies on."""
        batches_taken = self.base_dataloader.batches_taken
        stride = self.base_dataloader.stride
        # Under a dispatcher, only rank 0 reads.
        if (
            batches_taken
            and not self.end_of_dataloader
            and not stride < batches_taken <= 2 * stride
        ):
            reason = f"it had read {batches_taken} batches at its first step, and not {2 * stride}"
            raise versions.unsupported(accelerate, reason)

    def _end_pass(self) -> None:
        self._iteration_state = IterationState.OVER
        self._goes_on = False

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch, unless this only repeats the one that a loaded state goes on with."""
        is_chosen = not self._is_beginning
        self._is_beginning = False
        if self._goes_on and epoch == self.iteration:
            self._goes_on = is_chosen
            return
        self._goes_on = False
        self.base_dataloader.catch_up(goes_on=False)
        if is_chosen:
            self._end_pass()
            extension.choose_epoch(self.base_dataloader, epoch)
        super().set_epoch(epoch)  # type: ignore[misc]

    def state_dict(self) -> WrapperState:
        """Returns the position in the pass, with the inner loader's state."""
        is_ahead = self.is_open and not self.end_of_dataloader
        return {
            **cast(WrapperState, self.base_dataloader.save(self._model_device, is_ahead=is_ahead)),
            "format_version": resume_points.VERSION,
            "iteration": self.iteration,
            "pass": self._iteration_state.value,
            "is_ahead": is_ahead,
        }

    def load_state_dict(self, state: WrapperState) -> None:
        """Makes the next pass the rest of the saved one."""
        resume_points.check(state)
        saved_state = IterationState(state["pass"])
        if saved_state is not IterationState.OVER:
            super().set_epoch(state["iteration"])  # type: ignore[misc]
        self.base_dataloader.load(state, self._model_device)
        self.iteration = state["iteration"]
        self.end_of_dataloader = not state["is_ahead"]
        self._iteration_state = saved_state
        self._goes_on = saved_state is not IterationState.OVER
        self._passes += 1

    def __getattr__(self, name: str) -> Any:
        """Refuses `skip_first_batches` on a resumed loader, when it reads the options here."""
        if self._goes_on and _is_within("skip_first_batches"):
            raise RuntimeError(
                "This loader has been resumed, and its next pass is the rest of the saved epoch. "
                "Iterate it as it is: with skip_first_batches, those batches would come twice."
            )
        return super().__getattr__(name)  # type: ignore[misc]

    def _update_state_dict(self) -> None:
        """Accelerate's own snapshot is not needed."""

    def _batches(self, *, goes_on: bool) -> Iterator[Batch]:
        return super().__iter__()  # type: ignore[misc, no-any-return]


class _Shard(Resumable, DataLoaderShard):  # type: ignore[misc]
    """The resumable wrapper with which each rank reads its own batches."""

    _needed = (*Resumable._needed, "rng_types", "synchronized_generator")
    rng_types: list[str] | None

    @property
    def _shuffler(self) -> torch.Generator | None:
        """The generator that Accelerate gives the sampler, so that all ranks shuffle alike."""
        return None if isinstance(self.dataset, IterableDataset) else self.synchronized_generator

    def _batches(self, *, goes_on: bool) -> Iterator[Batch]:
        batches = super()._batches(goes_on=goes_on)
        base = self.base_dataloader
        if goes_on:
            # The ranks' generators are made equal at the start of an epoch, which this is not.
            types = self.rng_types
            self.rng_types = None
            try:
                with contextlib.suppress(StopIteration):
                    batches = _after(next(batches), batches)
            finally:
                self.rng_types = types
        elif base.seed is not None and self._shuffler is not None:
            self._shuffler.manual_seed(extension.order_seed(base.seed, extension.next_epoch(base)))
        return batches


class _Dispatcher(Resumable, DataLoaderDispatcher):  # type: ignore[misc]
    """The wrapper with which rank 0 reads for all. It pads a last batch from the first."""

    _needed = (*Resumable._needed, "_drop_last", "slice_fn", "split_batches", "state")
    _padding: list[torch.Tensor] | None = None
    _is_first_slice = False

    def state_dict(self) -> WrapperState:
        return {**super().state_dict(), "filling": self._padding}

    def load_state_dict(self, state: WrapperState) -> None:
        super().load_state_dict(state)
        self._padding = state.get("filling")

    def _slice(self, *arguments: Any, **keywords: Any) -> Any:
        part = vars(self)["slice_fn"](*arguments, **keywords)
        is_first = self._is_first_slice
        self._is_first_slice = False
        if not is_first:
            return part
        if self._padding is None:
            leaves: list[torch.Tensor] = []
            recursively_apply(lambda leaf: leaves.append(leaf.to("cpu", copy=True)) or leaf, part)  # type: ignore[func-returns-value]
            self._padding = leaves
            return part
        saved = iter(self._padding)
        return recursively_apply(lambda leaf: next(saved).to(leaf.device), part)

    slice_fn = property(lambda self: self._slice)

    def _batches(self, *, goes_on: bool) -> Iterator[Batch]:
        self._is_first_slice = not self._drop_last and self.state.num_processes > 1
        self._padding = self._padding if goes_on else None
        return super()._batches(goes_on=goes_on)


def _is_within(function: str) -> bool:
    """Returns whether a function of this name is among the callers."""
    callers = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_code.co_name == function for frame, _ in callers)


def _after(first: Batch, rest: Iterator[Batch]) -> Iterator[Batch]:
    yield first
    del first
    yield from rest


_OURS: dict[type, type[Resumable]] = {DataLoaderShard: _Shard, DataLoaderDispatcher: _Dispatcher}
