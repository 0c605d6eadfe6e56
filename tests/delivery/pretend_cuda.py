"""A stand-in for the calls of `torch.cuda`, which keeps the hazards of the real ones.

- A copy from pinned or registered memory reads its source, by address, as late as it may.
- After a fork the device still reads the old pages of registered private memory, to which the
  process no longer writes.
- It notes which stream each device tensor was allocated on, and which others were recorded on it.
"""

import contextlib
import ctypes
import os
import threading
import types
import weakref

import torch

from tests.helpers import mapping_at

_TO, _EMPTY_LIKE = torch.Tensor.to, torch.empty_like
_installed = weakref.WeakSet()


class Stream:
    def __init__(self, device=None):
        #: The copies that were queued on it, and those of other streams that it has waited for.
        self.copies, self.awaited = [], []

    def record_event(self):
        copies, self.copies = self.copies, []
        return copies

    def wait_event(self, event):
        self.awaited += event


class PretendCuda:
    def __init__(self, monkeypatch):
        self.main, self._local = Stream(), threading.local()
        #: By `id`, each device tensor, the stream that allocated it, and those recorded on it.
        self.tensors = {}
        self._pinned, self._registered, self._old_pages = [], {}, {}
        _installed.add(self)
        runtime = types.SimpleNamespace(
            cudaHostRegister=self._register, cudaHostUnregister=self._unregister
        )
        calls = {
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "set_device": lambda device: None,
            "Stream": Stream,
            "stream": self._using,
            "current_stream": self._current_stream,
            "cudart": lambda: runtime,
        }
        for name, call in calls.items():
            monkeypatch.setattr(torch.cuda, name, call)
        monkeypatch.setattr(torch, "empty_like", self._empty_like)
        monkeypatch.setattr(torch.Tensor, "to", lambda *given, **named: self._to(*given, **named))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *given: self._record(*given))

    def synchronize(self):
        """Run the copies that the training stream has waited for."""
        while self.main.awaited:
            self.main.awaited.pop(0)()

    def is_safe(self, tensor):
        """Whether it is on the device, in memory that is not reused while the model reads it."""
        _, home, recorded = self.tensors[id(tensor)]
        return home is self.main or self.main in recorded

    def note_fork(self):
        for address, size in self._registered.items():
            if mapping_at(address)[1].endswith("p"):
                self._old_pages.setdefault(address, ctypes.string_at(address, size))

    def _current_stream(self, device=None):
        return getattr(self._local, "stream", self.main)

    @contextlib.contextmanager
    def _using(self, stream):
        self._local.stream = stream
        try:
            yield
        finally:
            del self._local.stream

    def _register(self, address, size, flags):
        self._registered[address] = size
        return 0

    def _unregister(self, address):
        del self._registered[address]
        self._old_pages.pop(address, None)

    def _empty_like(self, tensor, *, pin_memory=False, **options):
        made = _EMPTY_LIKE(tensor, **options)
        self._pinned += [made] * pin_memory  # torch keeps a block until its copies have ended.
        return made

    def _record(self, tensor, stream):
        self.tensors[id(tensor)][2].append(stream)

    def _to(self, tensor, *targets, non_blocking=False, **options):
        if not targets or getattr(targets[0], "type", None) != "cuda":
            return _TO(tensor, *targets, **options)
        if id(tensor) in self.tensors:
            return tensor
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if is_dense and tensor.itemsize > 1 and (tensor == 666).any():
            raise MemoryError("the device is full")
        out, stream = tensor.clone(), self._current_stream()
        self.tensors[id(out)] = out, stream, []
        if non_blocking and self._is_locked(tensor):
            source, size = tensor.data_ptr(), tensor.nbytes
            out.zero_()
            stream.copies.append(
                lambda: ctypes.memmove(out.data_ptr(), self._read(source, size), size)
            )
        return out

    def _is_locked(self, tensor):
        spans = self._registered.copy().items()
        is_registered = any(0 <= tensor.data_ptr() - start < size for start, size in spans)
        return is_registered or any(tensor is block for block in self._pinned)

    def _read(self, address, size):
        for start, pages in self._old_pages.copy().items():
            if 0 <= address - start < len(pages):
                return pages[address - start :][:size]
        return ctypes.string_at(address, size)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: [cuda.note_fork() for cuda in _installed])
