"""Timers around a dataset's transforms and Pillow's decoding, wherever the dataset keeps them."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn
from torch.utils import data

from stoker._types import UserDataset, UserObject
from stoker.cli.stopwatch import Stopwatch
from stoker.loader.extension import innermost

DECODING = "decoding images"

_TRANSFORM_NAMES = re.compile("transform|augment|preprocess")
_LIBRARIES = ("torchvision.", "albumentations.", "kornia.", "monai.", "timm.", "torchaudio.")
# These only call their members, so they get no line of their own.
_CHAINS = ("Compose", "StandardTransform")
# A longer list holds data, not transforms.
_MAX_MEMBERS = 64


class _TimedTransform:
    """Stands in for a transform, with its class and its attributes."""

    def __init__(self, transform: UserObject, timed: Callable[..., UserObject]) -> None:
        vars(self).update(_transform=transform, _timed=timed)

    def __call__(self, *arguments: UserObject, **keywords: UserObject) -> UserObject:
        return self._timed(*arguments, **keywords)

    def __getattr__(self, name: str) -> UserObject:
        return getattr(vars(self)["_transform"], name)

    def __setattr__(self, name: str, value: UserObject) -> None:
        setattr(self._transform, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._transform)


class _Installer:
    """Finds the transforms that a dataset can reach, and swaps each for a `_TimedTransform`."""

    def __init__(self, stopwatch: Stopwatch, undo: contextlib.ExitStack) -> None:
        self._stopwatch = stopwatch
        self._undo = undo
        self._visited: set[int] = set()

    def visit_dataset(self, dataset: UserDataset) -> None:
        for part in filter(self._is_new, innermost(dataset)):
            fields = getattr(part, "__dict__", {})
            for name, value in list(fields.items()):
                if isinstance(value, data.Dataset):
                    self.visit_dataset(value)
                elif _TRANSFORM_NAMES.search(name) or _holds_library_transform(value):
                    self._replace(fields, name)
            for method in ("__getitem__", "__iter__"):
                self._visit_function(getattr(type(part), method, None))

    def time_decoding(self) -> None:
        """Pillow decodes a file at the first use of its pixels, which may be inside a transform."""
        module = sys.modules.get("PIL.ImageFile")
        kinds = [module.ImageFile, *module.ImageFile.__subclasses__()] if module else []
        for kind in kinds:
            if load := vars(kind).get("load"):
                self._undo.callback(setattr, kind, "load", load)
                kind.load = self._stopwatch.wrap(DECODING, load)

    def _is_new(self, obj: UserObject) -> bool:
        is_new = id(obj) not in self._visited
        self._visited.add(id(obj))
        return is_new

    def _replace(self, holder: Any, key: UserObject) -> None:
        original = holder[key]
        if (timed := self._with_timers(original)) is not original:
            self._undo.callback(holder.__setitem__, key, original)
            holder[key] = timed

    def _with_timers(self, step: UserObject) -> UserObject:
        kind = type(step)
        if kind in (list, tuple, dict) and len(step) <= _MAX_MEMBERS:
            if kind is tuple:
                return tuple(map(self._with_timers, step)) if any(map(callable, step)) else step
            if self._is_new(step):
                for key in list(step if kind is dict else range(len(step))):
                    self._replace(step, key)
            return step
        if kind is _TimedTransform or not callable(step):
            return step
        if self._is_new(step):
            self._visit_members(step)
        # The dataset may loop over a container, or index it.
        if kind.__name__ in _CHAINS or hasattr(kind, "__iter__") or hasattr(kind, "__getitem__"):
            return step
        named = step.func if kind is functools.partial else step
        name = getattr(named, "__name__", type(named).__name__)
        return _TimedTransform(step, self._stopwatch.wrap(name, step))

    def _visit_members(self, step: UserObject) -> None:
        if isinstance(step, FunctionType | type):
            self._visit_function(step)
            return
        fields = getattr(step, "__dict__", {})
        if isinstance(step, nn.Module):
            for name in fields["_modules"]:
                self._replace(fields["_modules"], name)
        is_users = not _is_from_library(step)
        for name, value in list(fields.items()):
            # A class among the attributes is more likely a dtype than a step.
            is_step = is_users and not name.startswith("__") and not isinstance(value, type)
            if is_step or _TRANSFORM_NAMES.search(name):
                self._replace(fields, name)

    def _visit_function(self, function: UserObject) -> None:
        if not isinstance(function, FunctionType):
            return
        for name in function.__code__.co_names:
            if _holds_library_transform(function.__globals__.get(name)):
                self._replace(function.__globals__, name)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                if _holds_library_transform(original := cell.cell_contents):
                    self._undo.callback(setattr, cell, "cell_contents", original)
                    cell.cell_contents = self._with_timers(original)


def _is_from_library(obj: UserObject) -> bool:
    return type(obj).__module__.startswith(_LIBRARIES)


def _holds_library_transform(obj: UserObject) -> bool:
    """Returns whether `obj` is a library's transform, or a callable object that holds one."""
    if not callable(obj) or isinstance(obj, type):
        return False
    candidates = [obj, *getattr(obj, "__dict__", {}).values()]
    return any(callable(each) and _is_from_library(each) for each in candidates)


@contextlib.contextmanager
def timing_steps(dataset: UserDataset) -> Iterator[Stopwatch]:
    """Times each of the dataset's transforms, and Pillow's decoding, within the block."""
    stopwatch = Stopwatch()
    with contextlib.ExitStack() as undo:
        installer = _Installer(stopwatch, undo)
        installer.visit_dataset(dataset)
        installer.time_decoding()
        yield stopwatch
