"""`device="cuda"`: copies that run ahead on a side stream, straight from pooled memory.

    our thread        copy each tensor ─ record an event ─ wait for it ─ let go of the host batch
    training thread                      make its stream wait for the event ─ use the batch

The host batch holds the leases of its segments, so none is reused or unmapped before its copy ends.
"""

import functools
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from stoker.delivery.nesting import moved, tensors_in
from stoker.diagnostics.errors import add_note
from stoker.forking.lane import Lane
from stoker.forking.promise import Promise
from stoker.transport.pool import segment_of
from stoker.transport.segments import Segment

_PORTABLE = 1


class Cuda:
    """Every call of CUDA that `Copier` makes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)

    def on_side_stream(self) -> AbstractContextManager[Any]:
        # The device is per thread, and using another would create a context there.
        torch.cuda.set_device(self.device)
        return torch.cuda.stream(self._stream)

    def register(self, address: int, size: int) -> bool:
        return not int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))

    def unregister(self, address: int) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.cudart().cudaHostUnregister(address)

    def copy(self, tensor: torch.Tensor, *, registered: bool) -> torch.Tensor:
        if not registered:
            # Always a copy: the dataset may refill a pinned buffer of its own.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(self.device, non_blocking=True)

    def record(self) -> Any:
        event = torch.cuda.Event(blocking=True)
        event.record(self._stream)
        return event

    def hand_over(self, event: Any, tensors: list[torch.Tensor]) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(event)
        for tensor in tensors:
            if tensor.is_cuda and tensor.layout is torch.strided and not tensor.is_nested:
                # Or, once it is dropped, the side stream could reuse memory that this one reads.
                tensor.record_stream(stream)


class Copier:
    # More would only take the model's memory.
    ahead = 2

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self._registry = cuda, _Registry(cuda)
        self._lane = Lane("stoker-copy")
        weakref.finalize(self, self._lane.close)

    def start(self, batch: Any) -> Callable[[], Any]:
        cuda, registry = self._cuda, self._registry
        issued: Promise[tuple[Any, Any]] = Promise()
        self._lane.submit(functools.partial(_copy, cuda, registry, batch, issued))

        def arrive() -> Any:
            copied, event = issued.result()
            cuda.hand_over(event, tensors := list(tensors_in(copied)))
            if all(tensor.device == cuda.device for tensor in tensors):
                return copied
            return moved(copied, cuda.device, lambda tensor: tensor.to(cuda.device))

        return arrive

    def deliver(self, batch: Any) -> Any:
        return self.start(batch)()


class _Registry:
    """Registers each segment on first use, for as long as it lives."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._is_refused = False

    def covers(self, tensor: torch.Tensor) -> bool:
        if (segment := segment_of(tensor)) is None:
            return False
        if not segment.is_registered and not self._is_refused:
            self._register(segment)
        return segment.is_registered

    def _register(self, segment: Segment) -> None:
        segment.is_registered = self._cuda.register(segment.address, segment.size)
        self._is_refused = not segment.is_registered
        if segment.is_registered:
            # The latest finalizer runs first, so this comes before the memory is unmapped.
            leaving = weakref.finalize(
                segment, _unregister, self._cuda, segment.address, os.getpid()
            )
            leaving.atexit = False


def _copy(cuda: Cuda, registry: _Registry, batch: Any, issued: Promise[tuple[Any, Any]]) -> None:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        # Any other kind is left to the training thread, and to its stream.
        return (
            cuda.copy(tensor, registered=registry.covers(tensor)) if _is_simple(tensor) else tensor
        )

    try:
        with cuda.on_side_stream():
            try:
                copied = moved(batch, cuda.device, copy)
                issued.set_result((copied, cuda.record()))
            finally:
                # Also after an error, when the earlier tensors may be on their way.
                cuda.record().synchronize()
    except BaseException as error:
        if not issued.done():
            add_note(error, f"Raised while the batch was copied to {cuda.device}.")
            issued.set_exception(error)
        del issued  # The traceback has this frame.


def _is_simple(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return tensor.is_cpu and is_dense and not tensor.requires_grad


def _unregister(cuda: Cuda, address: int, owner: int) -> None:
    if os.getpid() == owner:
        cuda.unregister(address)
