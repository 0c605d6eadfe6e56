"""Summarising a value as plain data, which is the same in every process if the value is."""

import collections
import contextlib
import enum
import functools
import hashlib
import marshal
import pathlib
import re
import sys
import types
from collections.abc import Iterable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.fetching.stacking import is_plain
from stoker.objects.references import is_users_module
from stoker.planning.attributes import module_of
from stoker.planning.caching.effects import (
    is_library_code,
    is_pure_transform,
    is_tokenizer,
)
from stoker.planning.caching.versions import file_version
from stoker.planning.refusals import NoPlan
from stoker.transport.pool import memory_of

#: Types that are their own summaries.
SIMPLE = frozenset({int, float, bool, complex, str, bytes, types.NoneType, types.EllipsisType})
#: Containers and arrays.
DATA = frozenset(
    {
        list,
        tuple,
        dict,
        collections.OrderedDict,
        set,
        frozenset,
        np.ndarray,
        np.memmap,
        torch.Tensor,
    }
)

_OTHER_ATOMS = (pathlib.PurePath, enum.Enum, torch.dtype, torch.device, np.dtype, range, re.Pattern)
_NAMED = (type, types.ModuleType, types.BuiltinFunctionType, np.ufunc)
# The summary of an object that takes longer is made once in each epoch.
_SLOW_SECONDS = 1e-3
#: What can be set on a tokenizer's model, whose vocabulary is read only once in an epoch.
_MODEL_OPTIONS = (
    *("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk"),
    *("ignore_merges", "max_input_chars_per_word", "unk_token"),
)


class Unreadable(Exception):
    """A value is too large, or of a kind whose content is unknown."""


class Limits(NamedTuple):
    """How much a summary may read. With `any_object`, it reads what pickling would."""

    objects: float
    array_bytes: float
    any_object: bool = False


class Summary(NamedTuple):
    """A value's whole content."""

    content: bytes
    #: The objects in it that could be changed in place, in the order in which they were met.
    members: list[Any]
    #: Whether it holds something, such as a connection, of which only the type is known.
    is_partial: bool


def is_atom(value: Any) -> bool:
    """Returns whether a value can never change, and holds no other."""
    return _is_atomic(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_atomic(kind: Any) -> bool:
    if issubclass(kind, np.generic):
        return kind is not np.void
    is_users = not issubclass(kind, enum.Enum) and is_users_module(kind.__module__)
    return kind in SIMPLE or (issubclass(kind, _OTHER_ATOMS) and not is_users)


class Summariser:
    """Makes one worker's summaries in one epoch."""

    def __init__(self, generation: bytes) -> None:
        self.generation = generation
        #: By `id`, each object that was slow to summarise, with its summary.
        self._slow: dict[int, tuple[Any, Summary]] = {}
        #: By `id`, size and options, each tokenizer with the digest of its vocabulary.
        self._vocabularies: dict[tuple[Any, ...], tuple[Any, bytes]] = {}

    def shallow(self, value: Any) -> Any:
        """Returns an atom's value, the name of code, and of anything else only its type."""
        kind: Any = type(value)
        if kind in SIMPLE:
            return value if value is not np.nan else ["numpy.nan"]
        if kind in DATA:
            return [kind.__name__]
        if kind is types.FunctionType:
            return [value.__qualname__, _digest_of_code(value.__code__)]
        if issubclass(kind, _NAMED):
            return [_name_of(value) if issubclass(kind, type) else value.__name__]
        if not is_atom(value):
            # NumPy's and Cython's functions, and bound methods, have classes of their own.
            is_routine = hasattr(kind, "__get__") and is_library_code(value)
            return [_name_of(kind), is_routine and str(getattr(value, "__qualname__", ""))]
        if issubclass(kind, np.generic):
            return [value.dtype.str, value.tobytes()]
        return [_name_of(kind), [value.pattern, value.flags] if kind is re.Pattern else repr(value)]

    def deep(self, value: Any, limits: Limits, *, is_held: bool = True) -> Summary:
        """Returns the summary of a value and all that it holds. Raises `Unreadable`.

        `is_held` says that it may be one of the dataset's own objects, and not a sample's.
        """
        is_held &= limits.any_object
        if is_held and id(value) in self._slow:
            return self._slow[id(value)][1]
        start = perf_counter()
        walk = _Walk(self, limits)
        try:
            summary = Summary(digest(walk.tree(value)), walk.members, walk.is_partial)
        except Exception as error:
            raise Unreadable from error
        if is_held and not _is_view(value) and perf_counter() - start > _SLOW_SECONDS:
            if len(self._slow) == 64:
                self._slow.pop(next(iter(self._slow)), None)
            self._slow[id(value)] = value, summary
        return summary

    def of_backend(self, core: Any) -> list[Any]:
        """Returns a summary of a `tokenizers.Tokenizer`, apart from its padding and truncation."""
        model = core.model
        options = [getattr(model, name, None) for name in _MODEL_OPTIONS]
        # Counting the added tokens in would copy the whole vocabulary.
        key = id(core), core.get_vocab_size(with_added_tokens=False), *options
        if key not in self._vocabularies:
            self._vocabularies[key] = core, digest(model.__getstate__())
        added = repr(sorted(core.get_added_tokens_decoder().items()))
        stages = core.normalizer, core.pre_tokenizer, core.post_processor
        states = [None if stage is None else stage.__getstate__() for stage in stages]
        return [self._vocabularies[key][1], added, states]


class _Walk:
    """Reads one value."""

    def __init__(self, summariser: Summariser, limits: Limits) -> None:
        self._summariser = summariser
        self._limits = limits
        self._objects_left = limits.objects
        self._seen: dict[int, tuple[int, Any]] = {}
        self.members: list[Any] = []
        self.is_partial = False

    def tree(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in SIMPLE:
            return value
        if kind not in DATA and (is_atom(value) or _is_installed(value)):
            return self._summariser.shallow(value)
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        if kind is not tuple:
            self.members.append(value)
        return [_name_of(kind), self._content(value)]

    def _content(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, set, frozenset, torch.Size) or _is_named_tuple(value):
            return self._all(value)
        if kind in (dict, collections.OrderedDict):
            return [self._all(value), self._all(value.values())]
        if kind is slice:
            return self._all((value.start, value.stop, value.step))
        if kind in (np.ndarray, np.memmap):
            has_objects = value.dtype.hasobject
            content = self._all(value.ravel().tolist()) if has_objects else self._bytes(value)
            return [
                value.dtype.str if value.dtype.isbuiltin else str(value.dtype),
                value.shape,
                value.strides,
                content,
            ]
        if kind is torch.Tensor and is_plain(value):
            self._check_size(value.nbytes)
            content = self._bytes(memory_of(value.contiguous()))
            return [str(value.dtype), tuple(value.shape), value.stride(), content]
        if kind is types.SimpleNamespace:
            return self.tree(vars(value))
        try:
            return self._of_library(value)
        except Unreadable:
            if not self._limits.any_object:
                raise
        return self._as_pickled(value)

    def _of_library(self, value: Any) -> Any:
        name = module_of(value).partition(".")[0], type(value).__name__
        if name == ("pandas", "Series"):
            self._check_size(value.nbytes, len(value))
            return self._all((value.name, str(value.dtype), value.index.tolist(), value.to_numpy()))
        if name == ("PIL", "Image") and value.palette is None:
            self._check_size(4 * value.width * value.height)
            return self._all((value.mode, value.size, value.info, value.tobytes()))
        if name in (("h5py", "File"), ("h5py", "Group"), ("h5py", "Dataset")) and value:
            file = value.file
            if file.mode == "r" and file.driver == "sec2":
                return [value.name, file_version(file.id.get_vfd_handle())]
        if is_pure_transform(value):
            from stoker.planning.vision.watch import check_untouched, option_fields

            with contextlib.suppress(NoPlan):
                check_untouched(value)
                return self.tree(option_fields(value))
        if is_tokenizer(value):
            return self._of_tokenizer(value)
        raise Unreadable

    def _of_tokenizer(self, tokenizer: Any) -> Any:
        fields = dict(getattr(tokenizer, "__dict__", {}))
        core = fields.pop("_tokenizer", tokenizer)
        # transformers sets the padding and the truncation anew for each call.
        own = [core.padding, core.truncation] if core is tokenizer else []
        options = {
            name: str(value)
            for name, value in fields.items()
            if type(value) in SIMPLE or name in ("_special_tokens_map", "model_input_names")
        }
        return [self._summariser.of_backend(core), own, options]

    def _as_pickled(self, value: Any) -> Any:
        if type(value) is types.FunctionType or issubclass(type(value), _NAMED):
            return self._summariser.shallow(value)
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            self.is_partial = True
            return self._summariser.generation
        if type(reduced) is str:
            return reduced
        return [self._all(reduced[:3]), *(self._all([*(items or ())]) for items in reduced[3:5])]

    def _all(self, values: Iterable[Any]) -> list[Any]:
        self._check_size(0, len(values))  # type: ignore[arg-type]
        return [*values] if SIMPLE.issuperset(map(type, values)) else [*map(self.tree, values)]

    def _bytes(self, array: np.typing.NDArray[Any]) -> bytes:
        self._check_size(array.nbytes)
        flat = np.asarray(array).ravel("K")
        return hashlib.sha1(flat.view(np.uint8).data, usedforsecurity=False).digest()

    def _check_size(self, size: int, objects: int = 1) -> None:
        self._objects_left -= objects
        if self._objects_left < 0 or size > self._limits.array_bytes:
            raise Unreadable


def digest(tree: Any) -> bytes:
    """Returns 20 bytes for plain data. `marshal`'s format 2 ignores which objects are shared."""
    return hashlib.sha1(marshal.dumps(tree, 2), usedforsecurity=False).digest()


def outline(fields: list[dict[str, Any]]) -> bytes:
    """Returns a digest of the text among some objects' attributes, and of each sequence's ends."""
    summariser = Summariser(b"")
    parts: list[Any] = []
    for value in (value for each in fields for value in each.values()):
        if module_of(value).startswith("pandas") and hasattr(value, "iloc"):
            value = value.iloc[:: max(len(value) - 1, 1)].to_numpy()
        if type(value) is str or issubclass(type(value), pathlib.PurePath):
            parts.append(str(value))
        elif type(value) in DATA:
            with contextlib.suppress(Exception):
                parts.append(len(value))
                parts.append(summariser.deep((value[0], value[-1]), Limits(256, 1 << 22)).content)
    return digest(parts)


def _is_installed(value: Any) -> bool:
    """Returns whether a value is a library's module, class or function."""
    if type(value) is types.ModuleType:
        return not is_users_module(value.__name__) and sys.modules.get(value.__name__) is value
    if type(value) is types.BuiltinFunctionType:
        return value.__self__ is None or issubclass(type(value.__self__), _NAMED)
    is_code = issubclass(type(value), _NAMED) or type(value) in (types.FunctionType, type(np.sum))
    return is_code and is_library_code(value)


def _is_view(value: Any) -> bool:
    """Returns whether a value is a part of an array, which is a new object at each reading."""
    if type(value) is torch.Tensor:
        return value.nbytes < value.untyped_storage().nbytes()
    return isinstance(value, np.ndarray) and value.nbytes < getattr(value.base, "nbytes", 0)


def holds_users_objects(value: Any) -> bool:
    """Returns whether an object of one of the user's classes is inside some containers."""
    waiting = [value]
    seen = {}
    while waiting:
        if is_users_module(module_of(item := waiting.pop())):
            return True
        if id(item) not in seen and isinstance(item, list | tuple | dict | np.ndarray):
            seen[id(item)] = item
            if isinstance(item, np.ndarray):
                item = item.ravel().tolist() if item.dtype.hasobject else ()
            members = item.values() if isinstance(item, dict) else item
            waiting += () if SIMPLE.issuperset(map(type, members)) else members
    return False


def _is_named_tuple(value: Any) -> bool:
    """Returns whether a value's class is straight from `namedtuple`, with no property added."""
    kind = type(value)
    is_named = kind.__bases__ == (tuple,) and "_fields" in vars(kind)
    return is_named and property not in map(type, vars(kind).values())


@functools.lru_cache(maxsize=1024)
def _name_of(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}{vars(kind).get('_fields', '')}"


@functools.lru_cache(maxsize=4096)
def _digest_of_code(code: types.CodeType) -> bytes:
    constants = [
        _digest_of_code(each)
        if type(each) is types.CodeType
        else repr(sorted(map(repr, each)) if type(each) is frozenset else each)
        for each in code.co_consts
    ]
    return digest([code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants])
