"""One rank's loaders as Lightning holds them: combined, and for a stream one batch ahead."""

from collections.abc import Callable
from typing import Any

from stoker.diagnostics.errors import StateError
from stoker.integrations import resume_points
from stoker.integrations.lightning import loops
from stoker.loader.installation import engine_of
from stoker.loader.options import option


class LoaderTracker:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit = trainer, trainer.fit_loop
        #: Where the loaders were before the batch that Lightning has read ahead.
        self._behind: dict[str, Any] | None = None
        #: The generators before this epoch's first hook, and before a validation on stopping.
        self._at_start: dict[str, Any] = {}
        self._at_stop: dict[str, Any] | None = None
        #: How many batches Lightning had taken when it last asked for one.
        self._taken: int | None = None
        for loader in self._loaders:
            if engine_of(loader) is None:
                kind = type(loader)
                raise TypeError(
                    f"ExactResume cannot resume a {kind.__module__}.{kind.__qualname__}. Train "
                    "from a stoker.DataLoader, or call stoker.install() first."
                )

    @property
    def is_fetching(self) -> bool:
        return bool(self._taken == self._fit.epoch_loop.batch_progress.total.ready)

    def before_epoch(self) -> None:
        self._at_start = self._generators().read()

    def before_validation(self) -> None:
        self._at_stop = self._drawn() if loops.validates_only_to_stop(self._trainer) else None

    def before_fetch(self) -> None:
        fetcher, self._at_stop = self._fit._data_fetcher, None
        self._taken = self._fit.epoch_loop.batch_progress.total.ready
        reads_ahead = fetcher.length is None and hasattr(fetcher, "batches")
        self._behind = self._here() if reads_ahead else None

    def begin_epoch(self) -> None:
        """A loader that has been made anew would give its epoch 0 again."""
        if self._fit._last_train_dl_reload_epoch == self._trainer.current_epoch > 0:
            self._choose_epoch()

    def save(self) -> dict[str, Any]:
        behind = None if self._fit.epoch_loop.batch_progress.is_last_batch else self._behind
        here = behind or self._here()
        return here | {
            "bookmarks": list(map(resume_points.usable, here["bookmarks"])),
            "is_ahead": behind is not None,
            "at_start": self._at_start,
            **(self._at_stop or self._drawn()),
        }

    def restore(
        self, saved: dict[str, Any], rehearse: Callable[[], None] | None, *, is_own: bool
    ) -> None:
        """Within an epoch, `rehearse` calls its first hooks. `is_own`: this very rank saved it."""
        is_in_epoch, self._at_start = rehearse is not None, saved["at_start"]
        if len(saved["bookmarks"]) != len(self._loaders):
            raise StateError(
                f"the checkpoint was saved with {len(saved['bookmarks'])} training loaders, and "
                f"this run has {len(self._loaders)}"
            )
        self._start_validators(saved["validators"])
        for loader in self._loaders:  # As Lightning did, for the epoch that the bookmarks are in.
            samplers: list[Any] = [loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
            for sampler in samplers:
                if callable(getattr(sampler, "set_epoch", None)):
                    sampler.set_epoch(self._trainer.current_epoch - (not is_in_epoch))
        # Lightning starts the workers of epoch 0 before its first hook, and of others after it.
        is_first = self._trainer.current_epoch == 0
        starts_early = any(
            loader.num_workers and (is_first or loader.persistent_workers)
            for loader in self._loaders
        )
        if not starts_early:
            self._rehearse(rehearse)
        try:
            self._reopen(saved)
        except StateError:
            # Between epochs it may rightly be another loader: one for another number of ranks, or
            # one that is about to be made anew.
            if is_in_epoch or (is_own and not self._fit._should_reload_train_dl):
                raise
            self._choose_epoch()
        if starts_early:
            self._rehearse(rehearse)
        if is_own:
            self._generators().write(saved["generators"])

    @property
    def _loaders(self) -> list[Any]:
        return list(self._fit._combined_loader.flattened)

    @property
    def _validators(self) -> list[Any]:
        combined = self._fit.epoch_loop.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _choose_epoch(self) -> None:
        for loader in self._loaders:
            if option(loader, "seed") is not None:
                resume_points.choose_epoch(loader, self._trainer.current_epoch)

    def _drawn(self) -> dict[str, Any]:
        validators = [_has_workers(loader) for loader in self._validators]
        return {"generators": self._generators().read(), "validators": validators}

    def _rehearse(self, rehearse: Callable[[], None] | None) -> None:
        if rehearse is not None:
            self._generators().write(self._at_start)
            rehearse()

    def _generators(self) -> Any:
        return resume_points.generators(self._loaders, self._trainer.strategy.root_device)

    def _here(self) -> dict[str, Any]:
        # Where shorter loaders are cycled, Lightning notes which have run out.
        spent = getattr(self._fit._combined_loader._iterator, "_consumed", [])
        return {"bookmarks": list(map(resume_points.take, self._loaders)), "spent": list(spent)}

    def _reopen(self, saved: dict[str, Any]) -> None:
        fetcher, combined = self._fit._data_fetcher, self._fit._combined_loader._iterator
        for loader, bookmark in zip(self._loaders, saved["bookmarks"], strict=True):
            resume_points.load(loader, bookmark)
        combined.iterators = list(map(resume_points.reopen, self._loaders))
        if saved["spent"]:
            combined._consumed = list(saved["spent"])
        fetcher.reset()
        if saved["is_ahead"]:
            self._behind = {key: saved[key] for key in ("bookmarks", "spent")}
            fetcher.batches.append(next(fetcher.iterator))

    def _start_validators(self, had_workers: list[bool]) -> None:
        """Persistent workers take a draw from the model's generator only when they start."""
        if any(had_workers) and not self._validators:
            self._trainer.validating = True
            self._fit.epoch_loop.val_loop.setup_data()
            self._trainer.training = True
        for loader, had in zip(self._validators, had_workers, strict=False):
            if had and not _has_workers(loader):
                iter(loader)


def _has_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False) and loader._iterator is not None)
