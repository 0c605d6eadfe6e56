"""`LoaderTracker`, which follows one rank's loaders as Lightning reads them."""

from collections.abc import Callable
from typing import TypedDict

from stoker._types import AnyLoader, UserSampler
from stoker.diagnostics.errors import StateError
from stoker.integrations import resume_points
from stoker.integrations.lightning import loops
from stoker.integrations.lightning.internals import Trainer
from stoker.integrations.resume_points import ResumePoint
from stoker.loader import extension
from stoker.loader.extension import Generators, GeneratorStates


class _LoaderStates(TypedDict):
    """Each loader's resume point, and whether it has run out where shorter loaders are cycled."""

    bookmarks: list[ResumePoint | Exception]
    spent: list[bool]


class _RandomState(TypedDict):
    """The generators, and which validation loaders have started persistent workers."""

    generators: GeneratorStates
    validators: list[bool]


class TrackerState(_RandomState):
    """What a `LoaderTracker` saves."""

    #: As in `_LoaderStates`.
    bookmarks: list[ResumePoint]
    spent: list[bool]
    #: Whether Lightning held a batch that it had read ahead.
    is_ahead: bool
    #: The generators before the epoch's first hook.
    at_start: GeneratorStates


class LoaderTracker:
    """Saves and restores one rank's loaders, which Lightning combines and may read ahead."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fit = trainer.fit_loop
        #: Where the loaders were before the batch that Lightning has read ahead.
        self._before_read_ahead: _LoaderStates | None = None
        #: The generators before this epoch's first hook, and before a validation on stopping.
        self._at_start: GeneratorStates = {}
        self._at_stop: _RandomState | None = None
        #: How many batches Lightning had taken when it last asked for one.
        self._taken: int | None = None
        for loader in self._loaders:
            if not extension.runs_on_stoker(loader):
                kind = type(loader)
                raise TypeError(
                    f"ExactResume cannot resume a {kind.__module__}.{kind.__qualname__}. Train "
                    "from a stoker.DataLoader, or call stoker.install() first."
                )

    @property
    def is_fetching(self) -> bool:
        """Whether Lightning has asked for a batch, and not yet begun its step."""
        return bool(self._taken == self._fit.epoch_loop.batch_progress.total.ready)

    def before_epoch(self) -> None:
        """Notes the generators before an epoch's first hook."""
        self._at_start = self._generators().read()

    def before_validation(self) -> None:
        """Notes the generators before a validation that only stopping early has caused."""
        self._at_stop = (
            self._generator_states() if loops.validates_only_to_stop(self._trainer) else None
        )

    def before_fetch(self) -> None:
        """Takes the loaders' resume points, if Lightning is about to read ahead."""
        fetcher = self._fit._data_fetcher
        self._at_stop = None
        self._taken = self._fit.epoch_loop.batch_progress.total.ready
        reads_ahead = fetcher.length is None and hasattr(fetcher, "batches")
        self._before_read_ahead = self._loader_states() if reads_ahead else None

    def begin_epoch(self) -> None:
        """Sets the epoch of loaders that were made anew, which would give epoch 0 again."""
        if self._fit._last_train_dl_reload_epoch == self._trainer.current_epoch > 0:
            self._choose_epoch()

    def save(self) -> TrackerState:
        """Returns the loaders' states, from before any batch that was read ahead."""
        before_read_ahead = (
            None if self._fit.epoch_loop.batch_progress.is_last_batch else self._before_read_ahead
        )
        states = before_read_ahead or self._loader_states()
        return {
            "spent": states["spent"],
            "bookmarks": list(map(resume_points.usable, states["bookmarks"])),
            "is_ahead": before_read_ahead is not None,
            "at_start": self._at_start,
            **(self._at_stop or self._generator_states()),
        }

    def restore(
        self, saved: TrackerState, replay_hooks: Callable[[], None] | None, *, is_own: bool
    ) -> None:
        """Puts the loaders and the generators back as they were saved.

        Within an epoch, `replay_hooks` calls its first hooks. `is_own` says that this very rank
        saved the state.
        """
        is_in_epoch = replay_hooks is not None
        self._at_start = saved["at_start"]
        if len(saved["bookmarks"]) != len(self._loaders):
            raise StateError(
                f"the checkpoint was saved with {len(saved['bookmarks'])} training loaders, and "
                f"this run has {len(self._loaders)}"
            )
        self._start_validators(saved["validators"])
        # As Lightning did, for the epoch that the resume points are in.
        epoch = self._trainer.current_epoch if is_in_epoch else self._trainer.current_epoch - 1
        for loader in self._loaders:
            samplers: list[UserSampler] = [
                loader.sampler,
                getattr(loader.batch_sampler, "sampler", None),
            ]
            for sampler in samplers:
                if callable(getattr(sampler, "set_epoch", None)):
                    sampler.set_epoch(epoch)
        # Lightning starts the workers of epoch 0 before its first hook, and of others after it.
        is_first = self._trainer.current_epoch == 0
        starts_early = any(
            loader.num_workers and (is_first or loader.persistent_workers)
            for loader in self._loaders
        )
        if not starts_early:
            self._replay_hooks(replay_hooks)
        try:
            self._reopen(saved)
        except StateError:
            # Between epochs it may rightly be another loader: one for another number of ranks, or
            # one that is about to be made anew.
            if is_in_epoch or (is_own and not self._fit._should_reload_train_dl):
                raise
            self._choose_epoch()
        if starts_early:
            self._replay_hooks(replay_hooks)
        if is_own:
            self._generators().write(saved["generators"])

    @property
    def _loaders(self) -> list[AnyLoader]:
        return list(self._fit._combined_loader.flattened)

    @property
    def _validators(self) -> list[AnyLoader]:
        combined = self._fit.epoch_loop.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _choose_epoch(self) -> None:
        for loader in self._loaders:
            if extension.own_options(loader)["seed"] is not None:
                extension.choose_epoch(loader, self._trainer.current_epoch)

    def _generator_states(self) -> _RandomState:
        validators = [_has_workers(loader) for loader in self._validators]
        return {"generators": self._generators().read(), "validators": validators}

    def _replay_hooks(self, replay_hooks: Callable[[], None] | None) -> None:
        if replay_hooks is not None:
            self._generators().write(self._at_start)
            replay_hooks()

    def _generators(self) -> Generators:
        return resume_points.generators(self._loaders, self._trainer.strategy.root_device)

    def _loader_states(self) -> _LoaderStates:
        # Where shorter loaders are cycled, Lightning notes which have run out.
        spent = getattr(self._fit._combined_loader._iterator, "_consumed", [])
        return {"bookmarks": list(map(resume_points.take, self._loaders)), "spent": list(spent)}

    def _reopen(self, saved: TrackerState) -> None:
        fetcher = self._fit._data_fetcher
        combined = self._fit._combined_loader._iterator
        for loader, point in zip(self._loaders, saved["bookmarks"], strict=True):
            resume_points.load(loader, point)
        combined.iterators = list(map(extension.reopen, self._loaders))
        if saved["spent"]:
            combined._consumed = list(saved["spent"])
        fetcher.reset()
        if saved["is_ahead"]:
            self._before_read_ahead = {"bookmarks": [*saved["bookmarks"]], "spent": saved["spent"]}
            fetcher.batches.append(next(fetcher.iterator))

    def _start_validators(self, had_workers: list[bool]) -> None:
        """Starts the persistent validation workers that were running, since starting draws."""
        if any(had_workers) and not self._validators:
            self._trainer.validating = True
            self._fit.epoch_loop.val_loop.setup_data()
            self._trainer.training = True
        for loader, had in zip(self._validators, had_workers, strict=False):
            if had and not _has_workers(loader):
                iter(loader)


def _has_workers(loader: AnyLoader) -> bool:
    return bool(getattr(loader, "persistent_workers", False) and loader._iterator is not None)
