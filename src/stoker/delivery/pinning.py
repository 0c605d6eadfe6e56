"""`PinTransfer`, which implements `pin_memory=True`.

Batches are copied into torch's own pinned blocks, because torch tracks asynchronous copies only
from those: a pooled buffer could be reused while `non_blocking=True` was still reading it.
"""

import functools
import warnings
import weakref
from collections.abc import Callable

import torch

from stoker import _torch
from stoker._types import Batch
from stoker.diagnostics.errors import add_note
from stoker.forking.fork_safe_thread import ForkSafeThread
from stoker.forking.promise import Promise


def pinning_device(pin_memory: bool, pin_memory_device: str) -> str | None:
    """Returns the kind of device to pin for, if any. Warns as torch does."""
    if not pin_memory:
        return None
    if pin_memory_device and _torch.VERSION < (2, 9):
        return torch.device(pin_memory_device).type
    if _torch.VERSION < (2, 7):
        return "cuda" if torch.cuda.is_available() else None
    if pin_memory_device:
        _warn(
            "pin_memory_device is deprecated, the current accelerator will be used as the device,"
            f"ignore pin_memory_device='{pin_memory_device}'."
        )
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device is not None and device.type != "mps":
        return device.type
    why = "no accelerator is found, then" if device is None else "not supported on MPS now,"
    _warn(f"'pin_memory' argument is set as true but {why} device pinned memory won't be used.")
    return None


class PinTransfer:
    """The `Transfer` to pinned memory. It pins prefetched batches while the training loop runs."""

    ahead = 64

    def __init__(self, device: str) -> None:
        self._device = device
        self._index = 0
        self._thread: ForkSafeThread | None = None

    def start(self, batch: Batch) -> Callable[[], Batch]:
        if self._thread is None:
            self._index = torch.get_device_module(self._device).current_device()
            self._thread = ForkSafeThread("stoker-pin")
            weakref.finalize(self, self._thread.close)
        pinned: Promise[Batch] = Promise()
        self._thread.submit(functools.partial(_pin, batch, self._device, self._index, pinned))
        return pinned.result

    def deliver(self, batch: Batch) -> Batch:
        return _pinned(batch, self._device)


def _pin(batch: Batch, device: str, index: int, pinned: Promise[Batch]) -> None:
    try:
        # The device is per thread, and pinning for another would create a context there.
        torch.get_device_module(device).set_device(index)
        pinned.set_result(_pinned(batch, device))
    except BaseException as error:
        add_note(error, f"Caught {type(error).__name__} in pin memory thread for device {index}.")
        pinned.set_exception(error)
        del pinned  # The traceback has this frame.


def _pinned(batch: Batch, device: str) -> Batch:
    # CUDA is every torch's default, and some warn of a device that is named.
    return _torch.pin_memory(batch, None if device == "cuda" else device)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
