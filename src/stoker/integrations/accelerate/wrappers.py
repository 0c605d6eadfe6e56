"""Accelerate's two wrappers around a loader, made to hold Stoker's and to resume in mid-epoch."""

import contextlib
import enum
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import accelerate
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import recursively_apply
from torch.utils.data import IterableDataset

from stoker.checkpoint.state_format import State
from stoker.integrations import resume_points, versions
from stoker.integrations.accelerate.read_ahead import ReadAhead
from stoker.randomness.seeds import SeedDomain, derive

OLDEST = "1.2"

versions.require_release(accelerate, OLDEST)


def adopt(wrapper: Any, options: Mapping[str, Any], device: torch.device) -> None:
    """Change what Accelerate has prepared in place, as it keeps its own references."""
    if type(wrapper) in (_Shard, _Dispatcher):
        return
    if (kind := _OURS.get(type(wrapper))) is None:
        raise TypeError(
            "Stoker's adapter needs the DataLoaderShard or DataLoaderDispatcher that Accelerate's "
            f"prepare makes, and this is a {type(wrapper).__name__}. Pass it through prepare."
        )
    versions.require_names(accelerate, wrapper, *kind._needed)
    stock = wrapper.base_dataloader
    base = ReadAhead(stock.dataset, num_workers=stock.num_workers, **options)
    vars(base).update({name: v for name, v in vars(stock).items() if name != "num_workers"})
    is_tensor_parallel = getattr(wrapper, "submesh_tp", None)
    if kind is _Dispatcher and not (wrapper.split_batches or is_tensor_parallel):
        base.stride = wrapper.state.num_processes
    vars(wrapper).update(base_dataloader=base, use_stateful_dataloader=False, _model_device=device)
    # The wrappers hide `__class__` behind a property.
    vars(object)["__class__"].__set__(wrapper, kind)


class IterationState(enum.Enum):
    """How the latest pass over a loader stands."""

    OVER = "over"
    RUNNING = "running"
    #: By a `break` or an exception. It is over once another loader delivers a batch.
    LEFT = "left"


class Resumable:
    """What both wrappers gain: a state that holds the place in a pass, and going on from it."""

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
    _company: Sequence[Any] = ()
    _pass = IterationState.OVER
    #: Whether the latest pass is a loaded one, and the next is the rest of it.
    _goes_on = False
    #: Whether the next `set_epoch` is the one with which Accelerate begins each pass.
    _is_beginning = False
    #: Counts the passes, since an old one's generator may be closed during a new one.
    _passes = 0

    @property
    def is_open(self) -> bool:
        return self._pass is not IterationState.OVER

    def __iter__(self) -> Iterator[Any]:
        goes_on = self._goes_on
        is_over = goes_on and self.end_of_dataloader
        self.base_dataloader.catch_up(goes_on=goes_on and not is_over)
        if is_over:
            self._end_pass()
            self.iteration += 1
            return
        # Loaders that were left together, as under `zip`, go on together.
        spares_company = goes_on and self._pass is IterationState.LEFT
        self._pass, self._is_beginning = IterationState.RUNNING, True
        self._passes = number = self._passes + 1
        ending, held, is_first = IterationState.LEFT, [], True
        try:
            for batch in self._batches(goes_on=goes_on):
                if is_first:
                    self._check_read_ahead()
                    is_first = False
                for other in () if spares_company else self._company:
                    if isinstance(other, Resumable) and other._pass is IterationState.LEFT:
                        other._end_pass()
                held.append(batch)
                spares_company = False
                del batch  # With no name for it here, its memory is free when the user's is.
                yield held.pop()
            ending = IterationState.OVER
        finally:
            if number == self._passes and self._pass is IterationState.RUNNING:
                self._pass = ending

    def _check_read_ahead(self) -> None:
        """A state is right only if Accelerate holds one step's batches when it delivers a step."""
        given, stride = self.base_dataloader.given, self.base_dataloader.stride
        # Under a dispatcher, only rank 0 reads.
        if given and not self.end_of_dataloader and not stride < given <= 2 * stride:
            reason = f"it had read {given} batches at its first step, and not {2 * stride}"
            raise versions.unsupported(accelerate, reason)

    def _end_pass(self) -> None:
        self._pass, self._goes_on = IterationState.OVER, False

    def set_epoch(self, epoch: int) -> None:
        is_chosen, self._is_beginning = not self._is_beginning, False
        if self._goes_on and epoch == self.iteration:
            self._goes_on = is_chosen
            return
        self._goes_on = False
        self.base_dataloader.catch_up(goes_on=False)
        if is_chosen:
            self._end_pass()
            resume_points.choose_epoch(self.base_dataloader, epoch)
        super().set_epoch(epoch)  # type: ignore[misc]

    def state_dict(self) -> State:
        is_ahead = self.is_open and not self.end_of_dataloader
        return self.base_dataloader.save(self._model_device, is_ahead=is_ahead) | {
            "format_version": resume_points.VERSION,
            "iteration": self.iteration,
            "pass": self._pass.value,
            "is_ahead": is_ahead,
        }

    def load_state_dict(self, state: State) -> None:
        resume_points.check(state)
        stood = IterationState(state["pass"])
        if stood is not IterationState.OVER:
            super().set_epoch(state["iteration"])  # type: ignore[misc]
        self.base_dataloader.load(state, self._model_device)
        self.iteration, self.end_of_dataloader = state["iteration"], not state["is_ahead"]
        self._pass, self._goes_on = stood, stood is not IterationState.OVER
        self._passes += 1

    def __getattr__(self, name: str) -> Any:
        """`skip_first_batches` reads the inner loader's options here, to build another loader."""
        if self._goes_on and _is_within("skip_first_batches"):
            raise RuntimeError(
                "This loader has been resumed, and its next pass is the rest of the saved epoch. "
                "Iterate it as it is: with skip_first_batches, those batches would come twice."
            )
        return super().__getattr__(name)  # type: ignore[misc]

    def _update_state_dict(self) -> None:
        """Accelerate's own snapshot is not needed."""

    def _batches(self, *, goes_on: bool) -> Iterator[Any]:
        return super().__iter__()  # type: ignore[misc, no-any-return]


class _Shard(Resumable, DataLoaderShard):  # type: ignore[misc]
    """Each rank reads its own batches."""

    _needed = (*Resumable._needed, "rng_types", "synchronized_generator")
    rng_types: Any

    @property
    def _shuffler(self) -> Any:
        """The generator that Accelerate gives the sampler, so that all ranks shuffle alike."""
        return None if isinstance(self.dataset, IterableDataset) else self.synchronized_generator

    def _batches(self, *, goes_on: bool) -> Iterator[Any]:
        batches, base = super()._batches(goes_on=goes_on), self.base_dataloader
        if goes_on:
            # The ranks' generators are made equal at the start of an epoch, which this is not.
            types, self.rng_types = self.rng_types, None
            try:
                with contextlib.suppress(StopIteration):
                    batches = _after(next(batches), batches)
            finally:
                self.rng_types = types
        elif base.seed is not None and self._shuffler is not None:
            self._shuffler.manual_seed(
                derive(base.seed, resume_points.next_epoch(base), SeedDomain.ORDER)
            )
        return batches


class _Dispatcher(Resumable, DataLoaderDispatcher):  # type: ignore[misc]
    """Rank 0 reads for all. It fills a short last batch up from the first, which is saved too."""

    _needed = (*Resumable._needed, "_drop_last", "slice_fn", "split_batches", "state")
    _filling: list[torch.Tensor] | None = None
    _is_first_slice = False

    def state_dict(self) -> State:
        return super().state_dict() | {"filling": self._filling}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._filling = state.get("filling")

    def _slice(self, *arguments: Any, **keywords: Any) -> Any:
        part = vars(self)["slice_fn"](*arguments, **keywords)
        is_first, self._is_first_slice = self._is_first_slice, False
        if not is_first:
            return part
        if self._filling is None:
            leaves: list[torch.Tensor] = []
            recursively_apply(lambda leaf: leaves.append(leaf.to("cpu", copy=True)) or leaf, part)  # type: ignore[func-returns-value]
            self._filling = leaves
            return part
        saved = iter(self._filling)
        return recursively_apply(lambda leaf: next(saved).to(leaf.device), part)

    slice_fn = property(lambda self: self._slice)

    def _batches(self, *, goes_on: bool) -> Iterator[Any]:
        self._is_first_slice = not self._drop_last and self.state.num_processes > 1
        self._filling = self._filling if goes_on else None
        return super()._batches(goes_on=goes_on)


def _is_within(function: str) -> bool:
    """Whether a function of this name is among the callers."""
    callers = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_code.co_name == function for frame, _ in callers)


def _after(first: Any, rest: Iterator[Any]) -> Iterator[Any]:
    yield first
    del first
    yield from rest


_OURS: dict[type, type[Resumable]] = {DataLoaderShard: _Shard, DataLoaderDispatcher: _Dispatcher}
