"""The callback, which adds every rank's place to a checkpoint."""

import functools
from typing import Any

import torch.distributed as dist

from stoker.diagnostics.errors import StateError, add_note
from stoker.integrations import resume_points
from stoker.integrations.lightning import internals, logs, loops
from stoker.integrations.lightning.hook_replay import replay_epoch_start
from stoker.integrations.lightning.loader_tracker import LoaderTracker

_KEY = "stoker"
_BASES = internals.callback_classes()


class ExactResume(*_BASES):  # type: ignore[misc]
    """Makes `trainer.fit(ckpt_path=...)` go on as the run that saved the checkpoint did.

    Each rank gets back its own loaders' states and its own generators, the model's included.
    """

    __module__ = "stoker.integrations.lightning"

    def __init__(self) -> None:
        self._feeding: LoaderTracker | None = None
        self._has_validated = False
        #: This rank's part as `fit` ended, after which Lightning drops what it is made from.
        self._last: dict[str, Any] | Exception | None = None
        #: The part that is being restored, for a hook that saves meanwhile.
        self._loading: dict[str, Any] | None = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            internals.check_trainer(trainer)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        internals.check_fetcher(trainer)
        self._feeding, self._last = LoaderTracker(trainer), None
        loops.watch(trainer, self._feeding)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        assert self._feeding is not None
        if self._loading is None:
            self._feeding.begin_epoch()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._has_validated = False

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._has_validated = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        try:
            self._last = self._part(trainer)
        except Exception as error:  # A run that never saves must not fail for this.
            self._last = error
        self._feeding = None
        loops.let_go(trainer)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        loops.let_go(trainer)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        parts = [self._part(trainer)]
        if dist.is_available() and dist.is_initialized():
            own, parts = parts[0], [None] * dist.get_world_size()
            dist.all_gather_object(parts, own)
        checkpoint[_KEY] = {"format_version": resume_points.VERSION, "ranks": parts}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        if _KEY in checkpoint:
            resume_points.check(checkpoint[_KEY])
        parts = checkpoint[_KEY]["ranks"] if _KEY in checkpoint else [None]
        if (part := parts[trainer.global_rank % len(parts)]) is None:
            if checkpoint["global_step"]:
                resume_points.warn_inexact("The checkpoint was saved without ExactResume")
            return
        place, is_own = part["place"], len(parts) == trainer.world_size
        if loops.is_in_epoch(place) and not is_own:
            raise StateError(
                f"the checkpoint was saved within an epoch on {len(parts)} ranks, and this run has "
                f"{trainer.world_size}, so Lightning's count of batches does not fit. Use as many "
                "ranks, or a checkpoint from an epoch's end."
            )
        if place["doubt"] is not None:
            resume_points.warn_inexact(f"The checkpoint was saved {place['doubt']}")
        restore = functools.partial(self._restore, trainer, part, is_own=is_own)
        loops.take_over(trainer, checkpoint["loops"]["fit_loop"], place, restore)

    def _part(self, trainer: Any) -> dict[str, Any] | None:
        """None before the first batch."""
        if isinstance(self._last, Exception):
            raise self._last
        if self._feeding is None or not trainer.fit_loop.epoch_loop.batch_progress.total.ready:
            return self._last
        if self._loading is not None:
            return self._loading
        place = loops.locate(
            trainer, has_validated=self._has_validated, is_fetching=self._feeding.is_fetching
        )
        return {"place": place, "feeding": self._feeding.save(), "logs": logs.save(trainer)}

    def _restore(self, trainer: Any, part: dict[str, Any], *, is_own: bool) -> None:
        assert self._feeding is not None
        is_in_epoch, self._loading = loops.is_in_epoch(part["place"]), part
        trainer.callback_metrics.update(part["logs"]["latest"])
        try:
            hooks = functools.partial(replay_epoch_start, trainer) if is_in_epoch else None
            self._feeding.restore(part["feeding"], hooks, is_own=is_own)
        except StateError as error:
            add_note(error, "To go on inexactly, resume once without ExactResume.")
            raise
        finally:
            self._loading = None
        if is_in_epoch:
            logs.restore(trainer, part["logs"]["gathered"])
