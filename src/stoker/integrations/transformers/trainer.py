"""`Trainer`, which puts Stoker under its loaders and each rank's position into a checkpoint."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from transformers import TrainerControl, TrainerState, TrainingArguments

from stoker import DataLoader
from stoker._types import UserObject
from stoker.diagnostics.errors import StateError
from stoker.integrations import resume_points, versions
from stoker.integrations.accelerate import files
from stoker.integrations.accelerate.preparing import options_of
from stoker.integrations.accelerate.wrappers import adopt
from stoker.integrations.transformers.resuming import Resume, TrainerFile
from stoker.loader.extension import checked_options, installed_options, usable_options

OLDEST = "4.57"
_OVERRIDDEN = (
    "_get_dataloader",
    "_inner_training_loop",
    "_load_rng_state",
    "_save_rng_state",
    "create_accelerator_and_postprocess",
    "get_batch_samples",
    "set_initial_training_values",
)

versions.require_release(transformers, OLDEST)
versions.require_names(transformers, transformers.Trainer, *_OVERRIDDEN)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that loads with Stoker, and resumes exactly from a checkpoint.

    For another trainer, put this first among the bases: `class Mine(Trainer, Seq2SeqTrainer)`.

    Args:
        *arguments: The positional arguments of `transformers.Trainer`.
        loader_options: Stoker's own keywords for its loaders, such as `{"cache": "8GB"}`.
        **keywords: The keywords of `transformers.Trainer`.

    Raises:
        TypeError: If `loader_options` has an unknown keyword.
        StateError: From `train(resume_from_checkpoint=...)`, if the checkpoint does not fit.

    Example:
        >>> import tempfile, transformers
        >>> args = transformers.TrainingArguments(tempfile.mkdtemp(), use_cpu=True, report_to=[])
        >>> model, rows = torch.nn.Linear(1, 1), [{"input": [1.0]}] * 16
        >>> trainer = Trainer(model, args, train_dataset=rows, loader_options={"seed": 1})
        >>> next(iter(trainer.get_train_dataloader()))["input"].shape
        torch.Size([8, 1])
    """

    __module__ = "stoker.integrations.transformers"

    def __init__(
        self, *arguments: Any, loader_options: Mapping[str, Any] | None = None, **keywords: Any
    ) -> None:
        self._loader_options = checked_options("loader_options", loader_options or {})
        self._epochs = _EpochTracker()
        #: While training goes on from a checkpoint that the adapter saved.
        self._resume: Resume | None = None
        #: The names of the evaluation datasets that have had a loader.
        self._evaluated: set[str] = set()
        self._train_loader: Any = None
        super().__init__(*arguments, **keywords)
        self.add_callback(self._epochs)

    def create_accelerator_and_postprocess(self) -> None:
        """Makes the accelerator, and has it keep any `stoker.DataLoader` that it prepares."""
        super().create_accelerator_and_postprocess()
        original = self.accelerator.prepare_data_loader

        def prepare(given: Any, *arguments: Any, **keywords: Any) -> Any:
            """Keeps the options of a `stoker.DataLoader` that a subclass prepares."""
            made = original(given, *arguments, **keywords)
            return self._adopted(made, options_of(given)) if isinstance(given, DataLoader) else made

        self.accelerator.prepare_data_loader = prepare

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Returns the evaluation loader, and notes that this dataset has had one."""
        self._evaluated.add(eval_dataset if isinstance(eval_dataset, str) else "eval")
        return super().get_eval_dataloader(eval_dataset)

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        """Returns the Trainer's own values, changed on resume to lead to the saved position."""
        # A subclass may have made the loader without `_get_dataloader`.
        self._train_loader = self._adopted(dataloader, {})
        values = super().set_initial_training_values(args, dataloader, *arguments, **keywords)
        self._epochs.per_epoch = values[1]
        return values if self._resume is None else self._resume.redirect(dataloader, values)

    def _get_dataloader(self, *arguments: Any, **keywords: Any) -> Any:
        # Smaller batches would falsify an evaluation, and could not be gathered from the ranks.
        changes = {} if keywords.get("is_training") else {"skip_errors": 0}
        return self._adopted(super()._get_dataloader(*arguments, **keywords), changes)

    def _inner_training_loop(
        self, *arguments: Any, resume_from_checkpoint: str | None, **keywords: Any
    ) -> Any:
        """Runs one attempt at training. Unlike `train`, this is given the checkpoint's folder."""
        keywords["resume_from_checkpoint"] = resume_from_checkpoint
        saved = self._read(resume_from_checkpoint)
        self._epochs.begin(saved)
        if saved is None:
            return super()._inner_training_loop(*arguments, **keywords)
        resume = Resume(self, saved)
        self._resume = resume
        self.callback_handler.callbacks.insert(0, resume)
        try:
            return super()._inner_training_loop(*arguments, **keywords)
        finally:
            self._resume = None
            self.remove_callback(resume)
            resume.release()

    def _read(self, folder: str | None) -> TrainerFile | None:
        """Returns this rank's file of the checkpoint, or None to let the Trainer resume."""
        if folder is None or self.args.ignore_data_skip:
            return None
        saved: TrainerFile | None = files.read(folder, self.accelerator)
        if saved is None:
            return None
        accumulated = self.args.gradient_accumulation_steps
        if saved["steps"] and saved["accumulated"] != accumulated:
            raise StateError(
                f"{folder} was saved within an epoch with gradient_accumulation_steps="
                f"{saved['accumulated']}, and this run has {accumulated}, so its count "
                "of batches does not fit. Use the same, or a checkpoint from an epoch's end."
            )
        if saved.get("accumulating"):
            why = f"{folder} was saved between two optimiser steps, without the gradients so far"
            resume_points.warn_inexact(why)
        return saved

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        saved: TrainerFile = {
            "epoch": self._epochs.epoch,
            "steps": self._epochs.steps,
            "accumulated": self.args.gradient_accumulation_steps,
            "accumulating": self._epochs.is_accumulating,
            "ends_epoch": self.control.should_epoch_stop,
            "loaders": [self._train_loader.state_dict()],
            "evaluated": sorted(self._evaluated),
        }
        files.write(output_dir, self.accelerator, saved)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Does nothing in an exact resume, where it would undo the draws of batches just read."""
        if self._resume is None:
            super()._load_rng_state(checkpoint)

    def _adopted(self, loader: Any, changes: Mapping[str, Any]) -> Any:
        options = {**installed_options, **self._loader_options, **changes}
        adopt(loader, usable_options(options, loader), self.args.device)
        base = loader.base_dataloader
        collator = getattr(base.collate_fn, "data_collator", base.collate_fn)
        if hasattr(collator, "create_rng") and collator.seed is not None:
            if base.num_workers:
                base.worker_init_fn = functools.partial(_seed, collator, base.worker_init_fn)
            else:
                _seed(collator, None, 0)
        return loader


def _seed(collator: UserObject, worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Has the masking collator make its generator now, as first use is too late to save it."""
    if worker_init_fn is not None:
        worker_init_fn(worker)
    process = os.getpid()
    if collator.generator is None or getattr(collator, "_generator_pid", process) != process:
        collator.create_rng()


class _EpochTracker(transformers.TrainerCallback):  # type: ignore[misc]
    """Counts the epochs and the steps within one.

    The Trainer works these out from the length of the loader, which a stream does not have.
    """

    epoch = 0
    steps = 0
    #: The Trainer's own number of steps in an epoch.
    per_epoch = 1
    #: Some releases carry the gradients of a stream's last batches into the next epoch.
    is_accumulating = False
    _saved_position: tuple[int, int] | None = None

    def begin(self, saved: TrainerFile | None) -> None:
        """Counts the next run from the position in `saved`, or from where the Trainer starts."""
        self._saved_position = None if saved is None else (saved["epoch"], saved["steps"])

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        epoch, steps = divmod(state.global_step, self.per_epoch)
        self.epoch, self.steps = self._saved_position or (
            epoch,
            0 if args.ignore_data_skip else steps,
        )
        self.is_accumulating = False

    def on_substep_end(self, *_: object, **__: object) -> None:
        self.is_accumulating = True

    def on_step_end(self, *_: object, **__: object) -> None:
        self.steps += 1
        self.is_accumulating = False

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **objects: Any
    ) -> None:
        """Counts the epoch, unless the end of training cut it short for a longer run to finish."""
        if not control.should_training_stop or objects["train_dataloader"].end_of_dataloader:
            self.epoch = self.epoch + 1
            self.steps = 0
