"""The `Transfer` protocol, and choosing the transfer to a device."""

from collections.abc import Callable
from typing import Protocol

import torch

from stoker._types import Batch
from stoker.delivery.cuda import CudaTransfer
from stoker.delivery.nesting import moved_to
from stoker.delivery.pinning import PinTransfer
from stoker.transport.pool import Pool
from stoker.transport.unconverted import Unconverted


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


class ConvertingTransfer:
    """A `Transfer` that converts an `Unconverted` batch: on its device, or before it is pinned."""

    def __init__(self, inner: Transfer | None, pool: Pool) -> None:
        self._inner = inner
        self._pool = pool
        self.ahead = 0 if inner is None else inner.ahead

    def start(self, batch: Batch) -> Callable[[], Batch]:
        if self._inner is None:
            return lambda: self._converted(batch)
        if type(self._inner) is PinTransfer:
            return self._inner.start(self._converted(batch))
        arrived = self._inner.start(batch)
        return lambda: self._converted(arrived())

    def deliver(self, batch: Batch) -> Batch:
        return self.start(batch)()

    def _converted(self, batch: Batch) -> Batch:
        return batch.converted(self._pool) if type(batch) is Unconverted else batch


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
