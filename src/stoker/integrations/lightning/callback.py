"""`ExactResume`, which adds every rank's position to a checkpoint."""

import functools
from typing import Any, TypedDict

import torch.distributed as dist

from stoker.diagnostics.errors import StateError, add_note
from stoker.integrations import resume_points
from stoker.integrations.lightning import internals, logs, loops
from stoker.integrations.lightning.hook_replay import replay_epoch_start
from stoker.integrations.lightning.internals import LightningModule, Trainer
from stoker.integrations.lightning.loader_tracker import LoaderTracker, TrackerState

_KEY = "stoker"
_BASES = internals.callback_classes()


class _RankState(TypedDict):
    """One rank's part of a checkpoint."""

    place: loops.LoopPosition
    feeding: TrackerState
    logs: logs.LogState


class ExactResume(*_BASES):  # type: ignore[misc]
    """A callback that makes `trainer.fit(ckpt_path=...)` go on as the run that saved it did.

    Each rank gets back its own loaders' states and its own generators, the model's included. The
    training loaders must be `stoker.DataLoader`s, or `stoker.install()` must be in force. It takes
    no arguments.

    Raises:
        TypeError: From `fit`, if a training loader does not run on Stoker.
        StateError: From `fit`, if the checkpoint does not fit the loaders or the number of ranks.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(callbacks=[ExactResume()], logger=False)
    """

    __module__ = "stoker.integrations.lightning"

    def __init__(self) -> None:
        self._tracker: LoaderTracker | None = None
        self._has_validated = False
        #: This rank's part as `fit` ended, after which Lightning drops what it is made from.
        self._last: _RankState | Exception | None = None
        #: The part that is being restored, for a hook that saves meanwhile.
        self._loading: _RankState | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            internals.check_trainer(trainer)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        internals.check_fetcher(trainer)
        self._tracker = LoaderTracker(trainer)
        self._last = None
        tracker = self._tracker
        loops.add_listeners(
            trainer, tracker.before_epoch, tracker.before_fetch, tracker.before_validation
        )

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        assert self._tracker is not None
        if self._loading is None:
            self._tracker.begin_epoch()

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._has_validated = False

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._has_validated = True

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        try:
            self._last = self._part(trainer)
        except Exception as error:  # A run that never saves must not fail for this.
            self._last = error
        self._tracker = None
        loops.remove_listeners(trainer)

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        self.on_train_end(trainer, module)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        loops.remove_listeners(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        own = self._part(trainer)
        parts = [own]
        if dist.is_available() and dist.is_initialized():
            parts = [None] * dist.get_world_size()
            dist.all_gather_object(parts, own)
        checkpoint[_KEY] = {"format_version": resume_points.VERSION, "ranks": parts}

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        if _KEY in checkpoint:
            resume_points.check(checkpoint[_KEY])
        parts = checkpoint[_KEY]["ranks"] if _KEY in checkpoint else [None]
        if (part := parts[trainer.global_rank % len(parts)]) is None:
            if checkpoint["global_step"]:
                resume_points.warn_inexact("The checkpoint was saved without ExactResume")
            return
        position = part["place"]
        is_own = len(parts) == trainer.world_size
        if loops.is_in_epoch(position) and not is_own:
            raise StateError(
                f"the checkpoint was saved within an epoch on {len(parts)} ranks, and this run has "
                f"{trainer.world_size}, so Lightning's count of batches does not fit. Use as many "
                "ranks, or a checkpoint from an epoch's end."
            )
        if position["doubt"] is not None:
            resume_points.warn_inexact(f"The checkpoint was saved {position['doubt']}")
        restore = functools.partial(self._restore, trainer, part, is_own=is_own)
        loops.take_over(trainer, checkpoint["loops"]["fit_loop"], position, restore)

    def _part(self, trainer: Trainer) -> _RankState | None:
        """Returns this rank's part of a checkpoint, or None before the first batch."""
        if isinstance(self._last, Exception):
            raise self._last
        if self._tracker is None or not trainer.fit_loop.epoch_loop.batch_progress.total.ready:
            return self._last
        if self._loading is not None:
            return self._loading
        position = loops.locate(
            trainer, has_validated=self._has_validated, is_fetching=self._tracker.is_fetching
        )
        return {"place": position, "feeding": self._tracker.save(), "logs": logs.save(trainer)}

    def _restore(self, trainer: Trainer, part: _RankState, *, is_own: bool) -> None:
        assert self._tracker is not None
        is_in_epoch = loops.is_in_epoch(part["place"])
        self._loading = part
        trainer.callback_metrics.update(part["logs"]["latest"])
        try:
            hooks = functools.partial(replay_epoch_start, trainer) if is_in_epoch else None
            self._tracker.restore(part["feeding"], hooks, is_own=is_own)
        except StateError as error:
            add_note(error, "To go on inexactly, resume once without ExactResume.")
            raise
        finally:
            self._loading = None
        if is_in_epoch:
            logs.restore(trainer, part["logs"]["gathered"])
