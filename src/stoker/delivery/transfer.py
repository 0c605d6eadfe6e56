"""What takes a finished batch to where the training loop wants it."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from stoker.delivery.cuda import CudaTransfer
from stoker.delivery.nesting import moved_to
from stoker.delivery.pinning import PinTransfer


class Transfer(Protocol):
    #: How many batches may be on their way, beyond the one that is being delivered.
    ahead: int

    def start(self, batch: Any) -> Callable[[], Any]:
        """Returns a function for the training thread, which gives the batch when it is there."""

    def deliver(self, batch: Any) -> Any:
        """For a batch that is wanted now."""


class DeviceTransfer:
    """For any device but CUDA's."""

    ahead = 0

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def start(self, batch: Any) -> Callable[[], Any]:
        return lambda: self.deliver(batch)

    def deliver(self, batch: Any) -> Any:
        return moved_to(batch, self._device)


def parse_device(device: object) -> torch.device:
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device should be a torch.device or a name like 'cuda', not {device!r}")
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a device: {error}") from None


def resolved(device: str | torch.device) -> torch.device:
    """With the index that `"cuda"` means in this thread."""
    device = parse_device(device)
    if device.type != "cuda":
        return device
    if (count := torch.cuda.device_count()) <= (device.index or 0):
        raise RuntimeError(f"device='{device}' was asked for, and torch finds {count} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def new_transfer(device: torch.device | None, pin_device: str | None) -> Transfer | None:
    if device is not None:
        return CudaTransfer(device) if device.type == "cuda" else DeviceTransfer(device)
    return None if pin_device is None else PinTransfer(pin_device)
