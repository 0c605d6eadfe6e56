"""`device="cuda"`: copies that run ahead on a side stream.

    copying thread    copy each tensor into pinned memory ─ start its transfer ─ record an event
    training thread   make its stream wait for the event ─ move what is left ─ use the batch

The pinned memory is torch's own. Its allocator keeps each block until the transfer from it has
ended, and it stays valid across a fork. Registering Stoker's pooled memory would save a copy, but
after a fork the device could read pages that the main process no longer writes to.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from stoker._types import Batch
from stoker.delivery.nesting import moved, moved_to
from stoker.diagnostics.errors import add_note
from stoker.forking.fork_safe_thread import ForkSafeThread
from stoker.forking.promise import Promise

T = TypeVar("T")


class CudaTransfer:
    """The `Transfer` to one CUDA device."""

    # More would only take the model's memory.
    ahead = 2

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._thread = ForkSafeThread("stoker-copy")
        weakref.finalize(self, self._thread.close)

    def start(self, batch: Batch) -> Callable[[], Batch]:
        issued: Promise[_PendingCopy] = Promise()
        self._thread.submit(functools.partial(_issue, batch, self._device, self._stream, issued))
        return lambda: issued.result().finish()

    def deliver(self, batch: Batch) -> Batch:
        return self.start(batch)()


@dataclass
class _PendingCopy:
    """One batch on its way. Only plain, dense tensors are allocated on the side stream.

    The training stream has to be recorded on all such memory, or the side stream could reuse it
    while that one still reads. A sparse tensor, or what an object's own `to` allocates, cannot be
    reached for that. So those are left to the training thread, and to its stream.
    """

    device: torch.device
    batch: Batch = None
    event: Any = None
    allocated: list[torch.Tensor] = field(default_factory=list)
    is_complete: bool = True

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Starts copying a dense tensor on the current stream."""
        if not _is_dense(tensor):
            return self.leave(tensor)
        # Always a copy: the dataset may refill a pinned buffer of its own.
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        self.allocated.append(pinned.to(self.device, non_blocking=True))
        return self.allocated[-1]

    def leave(self, value: T) -> T:
        """Leaves a value for `finish` to move."""
        self.is_complete = False
        return value

    def finish(self) -> Batch:
        """Returns the batch, and makes the calling thread's current stream wait for it."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self.event)
        for tensor in self.allocated:
            tensor.record_stream(stream)
        return self.batch if self.is_complete else moved_to(self.batch, self.device)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Returns whether it is one block of CPU memory. A subclass may be a wrapper around several."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = is_wrapper or tensor.is_nested or tensor.is_quantized or tensor.requires_grad
    return tensor.is_cpu and tensor.layout is torch.strided and not is_special


def _issue(
    batch: Batch, device: torch.device, stream: torch.cuda.Stream, issued: Promise[_PendingCopy]
) -> None:
    try:
        # The device is per thread, and using another would create a context there.
        torch.cuda.set_device(device)
        transfer = _PendingCopy(device)
        with torch.cuda.stream(stream):
            transfer.batch = moved(batch, device, transfer.copy, transfer.leave)
        transfer.event = stream.record_event()
        issued.set_result(transfer)
    except BaseException as error:
        add_note(error, f"Raised while the batch was copied to {device}.")
        issued.set_exception(error)
        del issued  # The traceback has this frame.
