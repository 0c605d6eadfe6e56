"""`pin_memory=True`.

Batches are copied into torch's own pinned blocks, because torch tracks asynchronous copies only
from those: a pooled buffer could be reused while `non_blocking=True` was still reading it.
"""

import warnings
from concurrent.futures import Future
from typing import Any

import torch

from stoker import _torch
from stoker.forking.lane import Lane


def pinning_device(pin_memory: bool, pin_memory_device: str) -> str | None:
    """The kind of device to pin for, if any. Warns as torch does."""
    if not pin_memory:
        return None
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


def pin(batch: Any, device: str) -> Any:
    return _torch.pin_memory(batch, device)


class Pinner:
    """Pins prefetched batches while the training loop runs."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._index = torch.accelerator.current_device_index()
        self._lane = Lane("stoker-pin")

    def start(self, batch: Any) -> Future[Any]:
        pinned: Future[Any] = Future()

        def job() -> None:
            try:
                # The device is per thread, and pinning for another would create a context there.
                torch.accelerator.set_device_index(self._index)
                pinned.set_result(pin(batch, self._device))
            except BaseException as error:
                error.add_note(
                    f"Caught {type(error).__name__} in pin memory thread for device {self._index}."
                )
                pinned.set_exception(error)

        self._lane.submit(job)
        return pinned

    def close(self) -> None:
        self._lane.close()


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
