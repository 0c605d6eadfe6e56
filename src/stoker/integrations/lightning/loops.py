"""Where in Lightning's loops a checkpoint was saved, and going on from that very line.

Left to itself, Lightning restarts near it. It may pass over a validation, an epoch's last hooks or
a plateau scheduler's step, each of which changes the weights, if only by its draws. So its own
restart is switched off, and the rest of the saved epoch is run from here.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypedDict

from stoker.integrations import resume_points, versions
from stoker.integrations.lightning import internals
from stoker.integrations.lightning.internals import Loop, Trainer

#: The stages, by what comes next. In the first four, an epoch is running.
FINISH_STEP = "finish step"
VALIDATE = "validate"
END_VALIDATION = "end validation"
TRAIN = "train"
END_EPOCH = "end epoch"
BEGIN_EPOCH = "begin epoch"

_BETWEEN = (END_EPOCH, BEGIN_EPOCH)


class LoopPosition(TypedDict):
    """Where in Lightning's loops a checkpoint was saved."""

    stage: str
    #: The epoch that is running, or comes next.
    epoch: int
    #: Why resuming from here cannot be exact, if so.
    doubt: str | None
    #: The epoch in which the training loaders were last made.
    reloaded: int


def locate(trainer: Trainer, *, has_validated: bool, is_fetching: bool) -> LoopPosition:
    """Returns where in its loops the trainer is now."""
    loop = trainer.fit_loop.epoch_loop
    epochs = trainer.fit_loop.epoch_progress.current
    batches = loop.batch_progress.current
    stage = TRAIN
    epoch = epochs.processed
    why_inexact = None
    if epochs.started == epochs.processed:
        was_stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if was_stopped and not loop._num_ready_batches_reached():
            epoch -= 1  # Lightning counts it as done, and a longer run would not have.
        else:
            stage = END_EPOCH if epochs.completed < epochs.processed else BEGIN_EPOCH
    elif batches.processed < batches.ready:
        stage = FINISH_STEP
        why_inexact = "in the middle of a step, which is not repeated"
    elif batches.completed < batches.ready:
        stage = VALIDATE
    elif trainer.validating:
        stage = END_VALIDATION if has_validated else VALIDATE
        why_inexact = (
            None if has_validated else "in the middle of a validation, which is begun anew"
        )
    elif is_fetching:
        why_inexact = "after a batch had failed to load, which may be left out"
    if stage not in _BETWEEN and loop._should_accumulate():
        why_inexact = (
            why_inexact or "between two optimiser steps, and the gradients so far are not in it"
        )
    reloaded = trainer.fit_loop._last_train_dl_reload_epoch
    return {"stage": stage, "epoch": epoch, "doubt": why_inexact, "reloaded": reloaded}


def is_in_epoch(position: LoopPosition) -> bool:
    """Returns whether an epoch was running at this position."""
    return position["stage"] not in _BETWEEN


def take_over(
    trainer: Trainer, saved: dict[str, Any], position: LoopPosition, restore: Callable[[], None]
) -> None:
    """Has `fit` go on from `position`. `saved` is the checkpoint's state of the fit loop.

    `restore` is called after the last hook that an unbroken run would not have called.
    """
    fit = trainer.fit_loop
    begun = position["epoch"] + 1 if is_in_epoch(position) else position["epoch"]
    saved["state_dict"].pop("combined_loader", None)  # Rank 0's.
    for scope in ("current", "total"):
        epochs = saved["epoch_progress"][scope]
        batches = saved["epoch_loop.batch_progress"][scope]
        epochs.update(
            ready=begun, started=begun, processed=position["epoch"], completed=position["epoch"]
        )
        batches.update(dict.fromkeys(batches, batches["ready"]))
    saved = copy.deepcopy(saved)

    def on_run_start() -> None:
        del fit.on_run_start
        fit.load_state_dict(saved)  # Again, as Lightning has moved its counters on.
        for loop in _loops_in(fit):
            loop.on_iteration_done()
        fit._last_train_dl_reload_epoch = position["reloaded"]
        fit.on_run_start()
        restore()
        _go_on(fit, position["stage"])

    fit.on_run_start = on_run_start


def add_listeners(trainer: Trainer, *listeners: Callable[[], None]) -> None:
    """Has three listeners called before any hook of an epoch, of a fetch and of a validation."""
    for (holder, name), listener in zip(_watched(trainer), listeners, strict=True):
        setattr(holder, name, functools.partial(_after, listener, getattr(holder, name)))


def remove_listeners(trainer: Trainer) -> None:
    """Undoes `add_listeners` and `take_over`."""
    for holder, name in [*_watched(trainer), (trainer.fit_loop, "on_run_start")]:
        vars(holder).pop(name, None)


def validates_only_to_stop(trainer: Trainer) -> bool:
    """Returns whether the validation that may follow this step would not be in an unbroken run."""
    fit = trainer.fit_loop
    if not trainer.should_stop or fit.epoch_loop._num_ready_batches_reached():
        return False
    trainer.should_stop = False
    try:
        return not fit.epoch_loop._should_check_val_fx(fit._data_fetcher)
    finally:
        trainer.should_stop = True


def _watched(trainer: Trainer) -> list[tuple[Any, str]]:
    fit = trainer.fit_loop
    loop = trainer.fit_loop.epoch_loop
    return [
        (fit.epoch_progress, "increment_ready"),
        (loop, "_on_before_fetch"),
        (loop, "on_advance_end"),
    ]


def _after(listener: Callable[[], None], method: Callable[..., None], *arguments: Any) -> None:
    listener()
    method(*arguments)


def _go_on(fit: Loop, stage: str) -> None:
    """Runs what was left of the saved epoch, from `stage` on."""
    loop = fit.epoch_loop
    step = fit.trainer.global_step
    if stage == END_EPOCH and loop._num_ready_batches_reached():
        fit.epoch_progress.current.completed -= 1
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        fit.epoch_progress.current.completed += 1
    if stage not in (TRAIN, *_BETWEEN):
        loop._skip_next_val = stage == END_VALIDATION
        loop.on_advance_end(fit._data_fetcher)
    for saver in fit.trainer.checkpoint_callbacks:
        # Or it would save this step again, after the first batch of an accumulation.
        if (every := getattr(saver, "_every_n_train_steps", 0)) and step % every == 0:
            saver._last_global_step_saved = step
    if stage in _BETWEEN:
        return
    before = loop.batch_progress.total.ready
    _run_the_rest_of_the_epoch(fit)
    try:
        fit.on_advance_end()
    except Exception as error:
        if loop.batch_progress.total.ready > before:
            raise
        _skip_epoch_end(fit, error)
    loop._results.clear()


def _run_the_rest_of_the_epoch(fit: Loop) -> None:
    """Runs the epoch's loop without resetting its counters or iterating its loaders anew."""
    loop = fit.epoch_loop
    restored = fit._combined_loader._iterator
    start = loop.on_run_start

    def on_run_start(*arguments: Any) -> None:
        loop._restarting = True  # Only here: later it would make the loop pass over a validation.
        try:
            start(*arguments)
        finally:
            loop._restarting = False
        if fit._combined_loader._iterator is not restored:
            reason = "its loop began the resumed epoch anew"
            raise versions.unsupported(internals.package_of(fit.trainer), reason)

    loop.reset = lambda: None
    loop.on_run_start = on_run_start
    try:
        fit.advance()
    finally:
        del loop.reset, loop.on_run_start
        fit.on_iteration_done()


def _skip_epoch_end(fit: Loop, error: Exception) -> None:
    """Skips the end of an epoch, as Lightning does after any checkpoint on the last batch."""
    resume_points.warn_inexact(
        "The checkpoint is from an epoch's last batch, and that epoch's end failed without the "
        f"outputs of its steps ({type(error).__name__}: {error}). The rest of it is passed over"
    )
    for epochs in (fit.epoch_progress.current, fit.epoch_progress.total):
        epochs.processed = epochs.started
        epochs.completed = epochs.processed
    fit.trainer._logger_connector.reset_results()


def _loops_in(loop: Loop) -> list[Loop]:
    children = [each for each in vars(loop).values() if hasattr(each, "on_iteration_done")]
    return [loop, *(inner for child in children for inner in _loops_in(child))]
