"""The `Transfer` protocol, and choosing the transfer to a device."""

from collections.abc import Callable
from typing import Protocol

import torch

from stoker._types import Batch
from stoker.delivery.cuda import CudaTransfer
from stoker.delivery.nesting import moved_to


class Transfer(Protocol):
    """Takes finished batches to where the training loop wants them."""

    #: How many batches may be on their way, beyond the one that is being delivered.
    ahead: int

    def start(self, batch: Batch) -> Callable[[], Batch]:
        """Starts transferring a batch, and returns a function that waits for the result."""

    def deliver(self, batch: Batch) -> Batch:
        """Transfers a batch that is wanted now, and returns the result."""


class DeviceTransfer:
    """The `Transfer` to any device but a CUDA one. It calls `to` when the batch is wanted."""

    ahead = 0

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def start(self, batch: Batch) -> Callable[[], Batch]:
        return lambda: self.deliver(batch)

    def deliver(self, batch: Batch) -> Batch:
        return moved_to(batch, self._device)


def parse_device(device: object) -> torch.device:
    """Returns the `device=` argument as a `torch.device`, or raises an error that names it."""
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device should be a torch.device or a name like 'cuda', not {device!r}")
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a device: {error}") from None


def resolved(device: str | torch.device) -> torch.device:
    """Returns the device with the index that `"cuda"` means in this thread."""
    device = parse_device(device)
    if device.type != "cuda":
        return device
    if (count := torch.cuda.device_count()) <= (device.index or 0):
        raise RuntimeError(f"device='{device}' was asked for, and torch finds {count} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def transfer_to(device: torch.device) -> Transfer:
    """Returns a new transfer to a device."""
    return CudaTransfer(device) if device.type == "cuda" else DeviceTransfer(device)
