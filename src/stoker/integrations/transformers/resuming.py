"""Making the Trainer's loop go on from the saved batch, with hooks that every release has.

The Trainer divides its global step by the steps of an epoch to find where it is, and reads the rest
of that epoch from a loader that `skip_first_batches` builds. `StepsPerEpoch` makes that division
give the saved position, and `Resume` has `get_batch_samples` read the restored loader instead.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import transformers

from stoker._types import Batch
from stoker.diagnostics.errors import StateError, add_note
from stoker.integrations import versions
from stoker.integrations.accelerate.wrappers import WrapperState


class TrainerFile(TypedDict):
    """What each rank adds to a Trainer's checkpoint."""

    #: The running epoch, and how many of its steps are done.
    epoch: int
    steps: int
    #: `gradient_accumulation_steps`, and whether the gradients of a step were incomplete.
    accumulated: int
    accumulating: bool
    #: Whether a callback had asked for the epoch to stop.
    ends_epoch: bool
    loaders: list[WrapperState]
    #: The names of the evaluation datasets that had a loader.
    evaluated: list[str]


class StepsPerEpoch(int):
    """A number of steps that gives the saved position when the global step is divided by it.

    Plain division is wrong for a stream, after an epoch that was cut short, and after an epoch's
    last step, where it passes over the evaluation at that epoch's end.
    """

    #: The epoch to begin with, given the global step, and how many of that epoch's steps are done.
    find_epoch: Callable[[int], int]
    steps_done: int
    gave_epoch = False
    gave_steps = False

    def __rfloordiv__(self, global_step: int) -> int:
        self.gave_epoch = True
        return self.find_epoch(global_step)

    def __rmod__(self, global_step: int) -> int:
        self.gave_steps = True
        return self.steps_done


class Resume(transformers.TrainerCallback):  # type: ignore[misc]
    """Restores the training loader and the generators in one resumed run of a trainer.

    It is the trainer's first callback, so that the other callbacks draw what they drew in the
    unbroken run. It raises an error if the Trainer would train without having been redirected.

    Args:
        saved: This rank's file of the checkpoint.
    """

    def __init__(self, trainer: transformers.Trainer, saved: TrainerFile) -> None:
        self._trainer = trainer
        self._saved = saved
        self._loader: Any = None
        self._per_epoch = StepsPerEpoch()
        self._is_restored = False
        #: The rest of the saved epoch, once the Trainer has asked for a batch of it.
        self._batches: Iterator[Batch] | None = None

    def redirect(self, loader: Any, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Changes the `values` of `set_initial_training_values` to lead to the saved position."""
        epochs, per_epoch, *others, max_steps = values
        self._loader = loader
        self._per_epoch = StepsPerEpoch(per_epoch)
        # In a run that is complete, the Trainer would take a step before it checks.
        self._per_epoch.find_epoch = lambda step: (
            self._saved["epoch"] if step < max_steps else epochs
        )
        self._per_epoch.steps_done = self._saved["steps"]
        return epochs, self._per_epoch, *others, max_steps

    def release(self) -> None:
        """Lets the Trainer read its own iterator again."""
        vars(self._trainer).pop("get_batch_samples", None)
        self._batches = None

    def on_train_begin(self, *_: object, **__: object) -> None:
        if not (self._per_epoch.gave_epoch and self._per_epoch.gave_steps):
            reason = "the Trainer did not take its place from set_initial_training_values"
            raise versions.unsupported(transformers, reason)

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        if self._is_restored:
            self.release()
        elif self._saved["steps"]:
            # On the instance, since a subclass's own method need not call its base's.
            original = self._trainer.get_batch_samples
            self._trainer.get_batch_samples = functools.partial(self._get_batch_samples, original)
        else:
            # The Trainer may call `set_epoch` before this hook, and restoring undoes that.
            was_set = self._loader.iteration == self._saved["epoch"]
            self._restore()
            if was_set:
                self._loader.set_epoch(self._saved["epoch"])

    def on_step_begin(self, *_: object, **__: object) -> None:
        if not self._is_restored:
            reason = "the Trainer did not read its batches with get_batch_samples"
            raise versions.unsupported(transformers, reason)

    def on_epoch_end(self, *_: object, **__: object) -> None:
        """Restores the loader if the saved step was the epoch's last, so that no batch was read."""
        if not self._is_restored:
            self._restore()

    def _get_batch_samples(
        self,
        original: Callable[..., Any],
        skipping: Iterator[Batch],
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Reads from the restored loader. The Trainer's iterator, `skipping`, is never started."""
        if self._batches is None:
            self._restore()
            # A stream may have run out.
            goes_on = self._loader.is_open and not self._saved["ends_epoch"]
            self._batches = iter(self._loader if goes_on else ())
        return original(self._batches, *arguments, **keywords)

    def _restore(self) -> None:
        self._is_restored = True
        self._start_evaluation_workers()
        try:
            self._loader.load_state_dict(self._saved["loaders"][0])
        except StateError as error:
            add_note(error, "To go on inexactly, delete the checkpoint's stoker_*.pt files.")
            raise

    def _start_evaluation_workers(self) -> None:
        """Starts the persistent evaluation workers that were running, since starting draws."""
        trainer = self._trainer
        names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
        for name in self._saved["evaluated"] if trainer.args.dataloader_persistent_workers else ():
            if name in names or (trainer.eval_dataset is not None and not names):
                iter(trainer.get_eval_dataloader(name if names else None).base_dataloader)
