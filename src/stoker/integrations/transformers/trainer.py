"""A `transformers.Trainer` whose loaders are Stoker's, and whose resume is exact."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import transformers

from stoker.diagnostics.errors import StateError, add_note
from stoker.integrations.accelerate import files
from stoker.integrations.accelerate.preparing import options_of
from stoker.integrations.accelerate.wrappers import adopt
from stoker.loader.dataloader import DataLoader
from stoker.loader.installation import checked_options, fitting, installed_options

__all__ = ["Trainer"]

_NEEDED = ("get_resumed_dataloader", "_init_training_state", "_get_dataloader", "_save_rng_state")
if _missing := [name for name in _NEEDED if not hasattr(transformers.Trainer, name)]:
    raise ImportError(
        f"The Trainer of transformers {transformers.__version__} has no {_missing[0]}. "
        "Stoker's adapter is tested with transformers 5.27."
    )


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes the arguments of `transformers.Trainer`.

    For another trainer, put this first among the bases: `class Mine(Trainer, Seq2SeqTrainer)`.

    Args:
        loader_options: Stoker's own keywords for its loaders, such as `{"cache": "8GB"}`.
    """

    def __init__(
        self, *arguments: Any, loader_options: Mapping[str, Any] | None = None, **keywords: Any
    ) -> None:
        self._loader_options = checked_options("loader_options", loader_options or {})
        self._epochs = _Epochs()
        #: What `_save_rng_state` wrote, until it is loaded; and whether there was such a thing.
        self._saved: dict[str, Any] | None = None
        self._is_exact = self._ends_epoch = False
        self._train_loader: Any = None
        super().__init__(*arguments, **keywords)
        self.add_callback(self._epochs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        stock = self.accelerator.prepare_data_loader

        def prepare(given: Any, *arguments: Any, **keywords: Any) -> Any:
            """A subclass may prepare a `stoker.DataLoader` with options of its own."""
            made = stock(given, *arguments, **keywords)
            return self._adopted(made, options_of(given)) if isinstance(given, DataLoader) else made

        self.accelerator.prepare_data_loader = prepare

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not self._is_exact:
            return super().get_resumed_dataloader(dataloader, num_batches)
        self._restore()
        # A stream may have run out.
        return dataloader if dataloader.is_open and not self._ends_epoch else ()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        # A subclass may have made the loader without `_get_dataloader`.
        self._train_loader = self._adopted(dataloader, {})
        return super().set_initial_training_values(args, dataloader)

    def _get_dataloader(self, *arguments: Any, **keywords: Any) -> Any:
        # Smaller batches would falsify an evaluation, and could not be gathered from the ranks.
        changes = {} if keywords.get("is_training") else {"skip_errors": 0}
        return self._adopted(super()._get_dataloader(*arguments, **keywords), changes)

    def _init_training_state(
        self, steps: int, per_epoch: int, epochs: int, folder: str | None, trial: Any
    ) -> tuple[int, int]:
        """The epoch to begin with, and how many of its batches are done."""
        epoch, batches = super()._init_training_state(steps, per_epoch, epochs, folder, trial)
        self._saved = None
        if folder is not None and not self.args.ignore_data_skip:
            self._saved = files.read(folder, self.accelerator)
        self._is_exact, accumulated = self._saved is not None, self.args.gradient_accumulation_steps
        if self._saved is not None:
            if self._saved["steps"] and self._saved["accumulated"] != accumulated:
                raise StateError(
                    f"{folder} was saved within an epoch with gradient_accumulation_steps="
                    f"{self._saved['accumulated']}, and this run has {accumulated}, so its count "
                    "of batches does not fit. Use the same, or a checkpoint from an epoch's end."
                )
            self._ends_epoch = self._saved["ends_epoch"]
            # After an epoch's last step it is run with no batches, for the evaluation at its end.
            epoch, batches = self._saved["epoch"], self._saved["steps"] * accumulated
            if self.state.global_step >= steps:  # The Trainer would take a step before it checks.
                epoch = epochs
        self._epochs.epoch, self._epochs.steps = epoch, batches // accumulated
        return epoch, batches

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        saved = {
            "epoch": self._epochs.epoch,
            "steps": self._epochs.steps,
            "accumulated": self.args.gradient_accumulation_steps,
            "ends_epoch": self.control.should_epoch_stop,
            "loaders": [self._train_loader.state_dict()],
            "evaluated": list(getattr(self, "_eval_dataloaders", ())),
        }
        files.write(output_dir, self.accelerator, saved)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """In mid-epoch the Trainer calls this after reading batches, whose draws it would undo."""
        if self._is_exact:
            self._restore()
        else:
            super()._load_rng_state(checkpoint)

    def _restore(self) -> None:
        saved, self._saved = self._saved, None
        if saved is None:
            return
        # Persistent workers take a draw from the model's generator only when they start.
        names = self.eval_dataset if isinstance(self.eval_dataset, dict) else {}
        for name in saved["evaluated"] if self.args.dataloader_persistent_workers else ():
            if name in names or (self.eval_dataset is not None and not names):
                iter(self.get_eval_dataloader(name if names else None).base_dataloader)
        try:
            self._train_loader.load_state_dict(saved["loaders"][0])
        except StateError as error:
            add_note(error, "To go on inexactly, delete the checkpoint's stoker_*.pt files.")
            raise

    def _adopted(self, loader: Any, changes: Mapping[str, Any]) -> Any:
        options = {**installed_options, **self._loader_options, **changes}
        adopt(loader, fitting(options, loader), self.args.device)
        base = loader.base_dataloader
        collator = getattr(base.collate_fn, "data_collator", base.collate_fn)
        if hasattr(collator, "create_rng") and collator.seed is not None:
            if base.num_workers:
                base.worker_init_fn = functools.partial(_seed, collator, base.worker_init_fn)
            else:
                _seed(collator, None, 0)
        return loader


def _seed(collator: Any, worker_init_fn: Any, worker: int) -> None:
    """The masking collator would make its generator on first use, too late for it to be saved."""
    if worker_init_fn is not None:
        worker_init_fn(worker)
    if collator.generator is None or collator._generator_pid != os.getpid():
        collator.create_rng(collator.return_tensors)


class _Epochs(transformers.TrainerCallback):  # type: ignore[misc]
    """The Trainer works these out from the length of the loader, which a stream does not have."""

    epoch = steps = 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.steps += 1

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """An epoch that was cut short by the end of training goes on in a longer run."""
        if not control.should_training_stop or objects["train_dataloader"].end_of_dataloader:
            self.epoch, self.steps = self.epoch + 1, 0
