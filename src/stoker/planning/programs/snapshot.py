"""`Snapshot`: what a forked worker would have of the objects that a program reads."""

import copy
import inspect
import itertools
import types
from typing import Any

import numpy as np
import torch

from stoker.objects.references import is_users_module, users_classes
from stoker.planning.attributes import Property, attribute, instance_dict
from stoker.planning.programs import frames, pictures
from stoker.planning.programs.indexing import ARRAYS
from stoker.planning.programs.reads import IS_HEAP_TYPE, Frozen, Read, outer_variable
from stoker.planning.shared_memory import Keep

# A larger container is taken to hold records. It is copied, and they are not.
_MAX_COLUMNS = 256
_MAX_PARTS = 1024
# Arrays are shared with the dataset, apart from these, which training loops often rewrite.
_COPIED = ("indices", "labels", "targets")
_PICKLING_METHODS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


class Snapshot:
    """A copy of a dataset that shares its arrays' memory, and the result of every read on it."""

    def __init__(self, dataset: Any, reads: list[Read], keep: Keep) -> None:
        self._keep = keep
        #: By the `id` of each owner, the reads of it.
        self._reads: dict[int, list[Read]] = {}
        for read in reads:
            self._reads.setdefault(id(read.owner), []).append(read)
        #: By `id`, each original with its copy.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self.dataset = self.copy_of(dataset)
        private = {key for key, (original, made) in self._copies.items() if made is not original}
        #: What the dataset's own code would read from the live objects, even on the copy.
        self._shared = [r for r in reads if id(r.owner) not in private or not _is_data(r)]
        self.frozen: Frozen = {}
        for read in reads:
            made = self.copy_of(read.owner)
            value = vars(made)[read.key] if self._is_copied(read) else self.copy_of(read.value)
            for owner in (read.owner, made):
                self.frozen[read.lookup, id(owner), read.key] = value

    def is_current(self) -> bool:
        """Returns whether the globals, classes and other shared things are as they were."""
        return all([read.holds() for read in self._shared])

    def copy_of(self, value: Any) -> Any:
        """Returns what stands for a value in the snapshot."""
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # For a container that holds itself.
            self._copies[id(value)] = value, self._copy(value)
        return self._copies[id(value)][1]

    def _is_copied(self, read: Read) -> bool:
        return _is_data(read) and self.copy_of(read.owner) is not read.owner

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict and len(value) <= _MAX_COLUMNS:
            return {key: self.copy_of(member) for key, member in value.items()}
        if kind in (list, tuple):
            members = map(id, itertools.islice(value, _MAX_PARTS))
            holds_datasets = not self._reads.keys().isdisjoint(members)
            if holds_datasets or (kind is tuple and len(value) <= _MAX_COLUMNS):
                return kind(map(self.copy_of, value))
        if kind in (list, dict, set):
            return value.copy()
        if kind is torch.Tensor and not value.requires_grad:
            return value.detach()
        if kind in ARRAYS:
            return value.view()
        if frames.is_table(value):
            return value.copy(deep=False)
        if kind is types.MethodType:
            return kind(value.__func__, self.copy_of(value.__self__))
        if kind is Property:
            return Property(value.getter, self.copy_of(value.instance))
        if pictures.is_transform(value):
            return copy.deepcopy(value)
        return (
            self._copy_instance(value) if id(value) in self._reads and _is_plain(value) else value
        )

    def _copy_instance(self, value: Any) -> Any:
        made = object.__new__(type(value))
        self._copies[id(value)] = value, made
        vars(made).update(vars(value))
        for read in filter(_is_data, self._reads[id(value)]):
            is_kept = read.key in _COPIED and type(read.value) in (torch.Tensor, np.ndarray)
            vars(made)[read.key] = (self._keep if is_kept else self.copy_of)(read.value)
        return made


def is_self_contained(reads: list[Read]) -> bool:
    """Returns whether the dataset's own code, run on a snapshot, would meet only its copies.

    It would not if a global, a closure or an object that is not copied leads to one that is.
    """
    owners = {id(read.owner) for read in reads}

    def is_copied(value: Any) -> bool:
        if type(value) is tuple:
            return any(map(is_copied, value[:_MAX_COLUMNS]))
        if type(value) is types.MethodType:
            return is_copied(value.__self__)
        is_data = type(value) in (list, dict, set) or frames.is_table(value)
        return is_data or pictures.is_transform(value) or (id(value) in owners and _is_plain(value))

    return not any(is_copied(read.value) for read in reads if not _is_plain(read.owner))


def needs_fork(reads: list[Read]) -> str | None:
    """Names something that was read, and that pickling the dataset would not carry."""
    for read in reads:
        if read.lookup is outer_variable:
            names = read.owner.__globals__
            is_users = read.key in names and is_users_module(names.get("__name__"))
            if is_users and not _is_installed_code(read.value):
                return f"the global {read.key}"
        elif type(read.owner) not in (types.ModuleType, types.FunctionType):
            kind = type(read.owner)
            if any(name in vars(k) for k in users_classes(kind) for name in _PICKLING_METHODS):
                return f"a {kind.__name__}, which pickles itself in its own way"
            if _is_data(read) and read.key not in instance_dict(read.owner):
                return f"the class attribute {read.key}"
    return None


def _is_data(read: Read) -> bool:
    """Returns whether a read gave a stored attribute, and not a method or a property."""
    is_computed = type(read.value) in (types.MethodType, Property) and not read.is_field
    return read.lookup is attribute and not is_computed


def _is_plain(value: Any) -> bool:
    """Returns whether an object is no more than its `__dict__`, and has nothing to finalise."""
    kind = type(value)
    for base in kind.__mro__[:-1]:
        is_native = "__new__" in vars(base) and type(vars(base)["__new__"]) is not staticmethod
        if is_native or vars(base).get("__slots__") or "__del__" in vars(base):
            return False
    return bool(kind.__dictoffset__ and kind.__flags__ & IS_HEAP_TYPE)


def _is_installed_code(value: Any) -> bool:
    """Whether `value` is a library's module, class or function, and so alike in every process."""
    if type(value) is types.ModuleType:
        return not is_users_module(value.__name__)
    is_code = inspect.isroutine(value) or isinstance(value, type | np.ufunc)
    return is_code and not is_users_module(getattr(value, "__module__", None) or "builtins")
