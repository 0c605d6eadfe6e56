"""Noticing that a library function which a plan bypasses has been replaced.

A plan names the functions that it stands in for. `library_code` follows the names in their
bytecode to everything that they can call in torchvision and Pillow, and to the functions of torch
and NumPy that those use. Each function found is checked once to be the library's own. After that,
one pass over the same names shows whether any has been rebound.
"""

import contextlib
import dis
import enum
import functools
import linecache
import operator
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stoker import _torch
from stoker.planning.refusals import NoPlan

#: A module or a class, and the name of one of its attributes.
Attribute = tuple[Any, str]
#: A library's table of functions, and a key in it.
Entry = tuple[dict[Any, Any], Any]

_LIBRARIES = frozenset({"torch", "torchvision", "PIL", "numpy", "pandas", "timm", "h5py"})
_TRUSTED = (_LIBRARIES | sys.stdlib_module_names) - {"unittest"}
# The packages whose functions are searched for further calls.
_FOLLOWED = ("torchvision", "PIL", "timm")
# Modules of small classes, whose instances do the work of the functions that make them.
_HELPER_MODULES = ("PIL.ImageEnhance", "PIL.ImageFilter", "PIL.ImageStat")
_ABSENT: Any = object()


class LibraryCode:
    """Attributes of modules and classes, and entries of tables, with their present values."""

    def __init__(self, attributes: Iterable[Attribute], entries: Iterable[Entry]) -> None:
        self.attributes = list(dict.fromkeys(attributes))
        self.entries = list({(id(table), key): (table, key) for table, key in entries}.values())
        self._stored = [vars(owner).get(name, _ABSENT) for owner, name in self.attributes]
        self._contents = [(table, key, table.get(key)) for table, key in self.entries]
        #: Each namespace in which a name is looked up, and is not to be found.
        self._absent: list[tuple[Mapping[str, Any], str]] = []
        present: dict[Any, list[str]] = {}
        for owner, name in self.attributes:
            if _find(owner, name) is _ABSENT:
                self._absent += [(vars(holder), name) for holder in _holders(owner)]
            else:
                present.setdefault(owner, []).append(name)
        # One call reads all of an owner's attributes, as this is done for every batch.
        self._reads: list[tuple[Any, Any, Any]] = []
        for owner, names in present.items():
            is_class = isinstance(owner, type)
            read: Any = (operator.attrgetter if is_class else operator.itemgetter)(*names)
            holder = owner if is_class else vars(owner)
            self._reads.append((read, holder, (read(holder),)))

    def is_unchanged(self) -> bool:
        for namespace, name in self._absent:
            if name in namespace:
                return False
        for table, key, value in self._contents:
            if table.get(key) is not value:
                return False
        try:
            for read, holder, values in self._reads:
                if read(holder) not in values:  # Unlike `!=`, this tries `is` first.
                    return False
        except (AttributeError, KeyError):
            return False
        return True

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put the recorded attributes back for a while. Every thread sees this."""
        with contextlib.ExitStack() as undo:
            for (owner, name), stored in zip(self.attributes, self._stored, strict=True):
                if (current := vars(owner).get(name, _ABSENT)) is not stored:
                    undo.callback(_assign, owner, name, current)
                    _assign(owner, name, stored)
            yield


_checked: dict[tuple[Any, ...], LibraryCode] = {}


def library_code(roots: tuple[Attribute, ...], classes: tuple[type, ...] = ()) -> LibraryCode:
    """The `roots` and all that they can call. Raises `NoPlan` if any of it has been replaced.

    A method call in the bytecode is taken to be on any of `classes` that has such a method. The
    same object is returned for as long as nothing in it changes.
    """
    code = _checked.get((roots, classes))
    if code is None or not code.is_unchanged():
        search = _Search(classes)
        for owner, name in roots:
            search.look_up(owner, name)
        code = LibraryCode(search.attributes, search.entries)
        _checked[roots, classes] = code
    return code


@functools.lru_cache(maxsize=64)
def combined(*codes: LibraryCode) -> LibraryCode:
    """All of `codes`, which must be unchanged, with each attribute once."""
    attributes = [attribute for code in codes for attribute in code.attributes]
    return LibraryCode(attributes, [entry for code in codes for entry in code.entries])


def is_original(value: Any) -> bool:
    """Whether `value` is the code or plain data of a library, and wraps nothing else."""
    value = _unwrapped(value)
    if isinstance(value, type):
        return _package(value.__module__) in _TRUSTED
    if type(value) is types.FunctionType:
        is_trusted = _package(value.__globals__.get("__name__")) in _TRUSTED
        return is_trusted and is_original(vars(value).get("__wrapped__"))
    if type(value) is types.MethodType:
        return is_original(value.__func__)
    if type(value).__name__ == "cython_function_or_method":
        is_trusted = _package(value.__module__) in _LIBRARIES
        return is_trusted and is_original(vars(value).get("__wrapped__"))
    home = _package(type(value).__module__)
    return home in _LIBRARIES or home in ("builtins", "typing", "enum")


def is_original_at(owner: Any, name: str) -> bool:
    """Whether an attribute is original, and is not another of the library's functions."""
    value = _unwrapped(_find(owner, name))
    if not is_original(value):
        return False
    own_name = getattr(value, "__name__", name) if callable(value) else name
    if name.startswith("_") or own_name == name or own_name.endswith(f"_{name}"):
        return True
    # It has another name, so one of the two modules should say why.
    alias = re.compile(rf"\b({own_name} as {name}|{name} = (\w+\.)*{own_name})\b")
    modules = (sys.modules.get(getattr(each, "__module__", ""), each) for each in (owner, value))
    files = (getattr(module, "__file__", None) or "" for module in modules)
    return any(alias.search("".join(linecache.getlines(file))) for file in files)


class _Search:
    """Collects what some library functions can call, and checks each on the way."""

    def __init__(self, classes: tuple[type, ...]) -> None:
        self._classes = classes
        # A subclass of another is listed for its kernels. Its methods would be found twice.
        self._receivers = [kind for kind in classes if set(kind.__mro__[1:]).isdisjoint(classes)]
        self._followed: set[Any] = set()
        self.attributes: list[Attribute] = []
        self.entries: list[Entry] = []

    def look_up(self, owner: Any, name: str) -> None:
        if not is_original_at(owner, name):
            raise NoPlan(f"{_title(owner)}.{name} has been replaced")
        self.attributes.append((owner, name))
        self._follow(_unwrapped(_find(owner, name)))

    def _follow(self, function: Any) -> None:
        if type(function) is not types.FunctionType or function in self._followed:
            return
        self._followed.add(function)
        module = sys.modules.get(function.__globals__["__name__"])
        if module is not None and _package(module.__name__) in _FOLLOWED:
            for is_global, names in dotted_names(function.__code__):
                for name in self._resolve(module, names) if is_global else names:
                    for kind in self._receivers:
                        self._resolve(kind, [name])
        self._follow(vars(function).get("__wrapped__"))
        kernels = _torch.kernels_of(function) or {}
        for kind, kernel in kernels.items():
            if kind in self._classes:
                if not is_original(kernel):
                    raise NoPlan(f"a kernel of {_title(function)} has been replaced")
                self.entries.append((kernels, kind))
                self._follow(kernel)

    def _resolve(self, owner: Any, names: list[str]) -> list[str]:
        """Look up a dotted name through modules and classes. Returns what is left of it."""
        for place, name in enumerate(names):
            value = _find(owner, name)
            if _is_irrelevant(value):
                return names[place + 1 :] if value is _ABSENT else []
            self.look_up(owner, name)
            if not issubclass(type(value), types.ModuleType | type):
                return names[place + 1 :]
            owner = value
        if isinstance(owner, type) and owner.__module__ in _HELPER_MODULES:
            self._look_into(owner)
        return []

    def _look_into(self, kind: type) -> None:
        """Looks up all that an instance of the class can run."""
        for name in dir(kind):
            if name == "__init__" or not name.startswith("_"):
                self.look_up(kind, name)


def _is_irrelevant(value: Any) -> bool:
    """True for data such as flags and enums, and for the standard library."""
    if type(value) is types.ModuleType:
        return _package(value.__name__) in sys.stdlib_module_names
    if isinstance(value, type) and _package(value.__module__) == "builtins":
        return True
    if isinstance(value, enum.EnumMeta | types.GetSetDescriptorType | types.MemberDescriptorType):
        return True
    is_code = callable(value) or hasattr(type(value), "__get__")
    return not is_code and type(value) is not types.SimpleNamespace


def _find(owner: Any, name: str) -> Any:
    """An attribute of a module or a class as it is stored, so that no descriptor runs."""
    for holder in _holders(owner):
        if name in vars(holder):
            return vars(holder)[name]
    return _ABSENT


def _holders(owner: Any) -> tuple[Any, ...]:
    return owner.__mro__ if isinstance(owner, type) else (owner,)


def _unwrapped(value: Any) -> Any:
    if type(value) is property:
        return value.fget
    if type(value) is functools.cached_property:
        return value.func
    if type(value) in (staticmethod, classmethod, type(combined)):
        return _unwrapped(value.__wrapped__)
    return value


@functools.cache
def dotted_names(code: types.CodeType) -> list[tuple[bool, list[str]]]:
    """Each chain such as `F.resize` or `.convert` in `code`, and whether it starts at a global."""
    chains: list[tuple[bool, list[str]]] = []
    continues = False
    for instruction in dis.get_instructions(code):
        is_global = instruction.opname == "LOAD_GLOBAL"
        if is_global or instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if is_global or not continues:
                chains.append((is_global, []))
            chains[-1][1].append(instruction.argval)
            continues = True
        elif instruction.opname != "EXTENDED_ARG":
            continues = False
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return chains + [chain for nested in inner for chain in dotted_names(nested)]


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _title(owner: Any) -> str:
    if isinstance(owner, types.ModuleType):
        return owner.__name__
    return f"{owner.__module__}.{owner.__name__}"


def _assign(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
