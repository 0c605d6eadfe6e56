"""What instrumented code calls. It tells the open recorders, and then does what the code meant."""

import contextlib
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from stoker.objects.references import is_users_module, names_used
from stoker.planning.attributes import class_attribute, instance_dict, module_of
from stoker.planning.caching import effects, trace
from stoker.planning.caching.effects import Effect, effect_of
from stoker.planning.caching.instrumenting import Instrumented, instrumented
from stoker.planning.caching.recorder import Recorder
from stoker.planning.caching.summaries import is_atom
from stoker.planning.caching.trace import ATTRIBUTE, CELL, CLASS_ATTRIBUTE, ITEM, LENGTH, PART
from stoker.planning.caching.versions import file_version
from stoker.planning.calls import dispatch
from stoker.planning.calls.survey import cached_function

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

#: The recorders of the calls in progress, outermost first. A library's call begins with none.
RECORDERS: ContextVar[tuple[Recorder, ...]] = ContextVar("recorders", default=())
#: The live variables for the function that is about to go on from a boundary.
RESTORED: ContextVar[dict[str, Any]] = ContextVar("restored")

_BOUND = (types.MethodType, types.BuiltinMethodType)
_FAILED: Any = object()


class Draws(RuntimeError):
    """A call draws a random number. The message names the call."""


def open_recorders() -> list[Recorder]:
    """Returns the recorders that still follow what happens."""
    return [recorder for recorder in RECORDERS.get() if recorder.is_open]


def _watching(value: Any) -> list[Recorder]:
    return [each for each in RECORDERS.get() if each.is_open and id(value) in each.numbers]


def _step(owner: Any, kind: int, operand: Any) -> Any:
    """Reads a value for the recorders that watch its owner. Returns `_FAILED` if it cannot."""
    if not (watching := _watching(owner)):
        return _FAILED
    try:
        value = watching[0].reader.read(owner, kind, operand)
    except Exception:
        return _FAILED
    for recorder in watching:
        recorder.note(owner, kind, operand, value)
    return value


def _field(owner: Any, name: str) -> Any:
    """Reads an attribute of a method or a function."""
    _step(owner, ATTRIBUTE, name)
    return getattr(owner, name)


def _method(owner: Any, name: str, passed: int = 0) -> Any:
    """Returns what Python's syntax would call on an object, if that is a function."""
    method = _step(owner, CLASS_ATTRIBUTE, (name, passed))
    return method if type(method) is types.FunctionType else None


class Hook(dispatch.Hook):
    """What instrumented code holds."""

    @staticmethod
    def outer(value: Any, name: str) -> Any:
        """Is shown each global that the code reads."""
        names = sys._getframe(1).f_globals
        for recorder in open_recorders() if names.get(name, _FAILED) is value else ():
            recorder.note(recorder.modules.get(id(names)), trace.GLOBAL, name, value)
        return value

    @staticmethod
    def attributes(owner: Any) -> Any:
        """Returns what to read an attribute from."""
        this = owner.__self__ if issubclass(type(owner), super) else owner
        return _Attributes(owner) if _watching(this) else owner

    @staticmethod
    def items(container: Any) -> Any:
        """Returns what to subscript."""
        return _Items(container) if _watching(container) else dispatch.indexed(container)

    @staticmethod
    def used(value: Any) -> Any:
        """Is shown a value whose whole content matters."""
        result = value
        for recorder in _watching(value):
            result = recorder.use(value)
        return result

    @staticmethod
    def tested(value: Any) -> Any:
        """Is shown a value whose truth matters."""
        kind = type(value)
        is_always_true = not (hasattr(kind, "__bool__") or hasattr(kind, "__len__"))
        is_sized = kind in (list, tuple, dict) and _step(value, LENGTH, None) is not _FAILED
        return value if is_always_true or is_sized else Hook.used(value)

    @staticmethod
    def changed(owner: Any) -> Any:
        """Is shown an object whose attribute or item is about to be set."""
        return Hook.unknown(owner) if _watching(owner) else owner

    @staticmethod
    def unknown(value: Any = None) -> Any:
        """Is called before anything that may not be repeatable."""
        for recorder in RECORDERS.get():
            if not recorder.is_declared:
                recorder.close()
        return value

    @staticmethod
    def callee(function: Any) -> Any:
        """Returns what to call."""
        return functools.partial(_call, function) if open_recorders() else dispatch.callee(function)

    @staticmethod
    def opener(function: Any) -> Any:
        """Like `callee`, for a call whose result is converted at once."""
        opener = dispatch.opener(function)
        if not open_recorders():
            return opener
        if effect_of(function) is not Effect.READS:
            return Hook.callee(function)

        def open_image(*arguments: Any, **keywords: Any) -> Any:
            return _call_library(function, arguments, keywords, Effect.READS, opener)

        return open_image

    @staticmethod
    def split(function: Any, value: Any) -> tuple[Any, Any]:
        """Applies the start of a `Compose` that draws nothing, and returns the rest of it."""
        if type(function).__name__ != "Compose" or (head := _step(function, PART, 0)) is _FAILED:
            return function, value
        tail = _step(function, PART, 1)
        return tail, _call(head, value)

    @staticmethod
    def boundary(number: int) -> None:
        """Offers the live variables to the recorder of the calling frame."""
        recorders = RECORDERS.get()
        if not recorders or not (recorder := recorders[-1]).is_open or recorder.depth != 1:
            return
        if recorder.wanted is None or number in recorder.wanted:
            variables = sys._getframe(1).f_locals
            live = sorted(recorder.boundaries[number].live)
            before = recorder.overhead
            recorder.offer(number, {name: variables[name] for name in live if name in variables})
            for outer in recorders[:-1]:
                outer.overhead += recorder.overhead - before
        if recorder.wanted and number >= max(recorder.wanted):
            recorder.close()

    @staticmethod
    def has_restored(name: str) -> bool:
        """Returns whether a variable had a value at the boundary."""
        return name in RESTORED.get()

    @staticmethod
    def restored(name: str) -> Any:
        """Hands over a variable's value."""
        return RESTORED.get().pop(name)


class _Attributes:
    """Records the attribute that is read from it."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getattribute__(self, name: str) -> Any:
        owner = object.__getattribute__(self, "owner")
        if issubclass(type(owner), super):
            this = owner.__self__
            if type(this) is owner.__self_class__:
                passed = type(this).__mro__.index(owner.__thisclass__) + 1
                stored = class_attribute(type(this), name, after=owner.__thisclass__)
                if type(stored) is types.FunctionType and _method(this, name, passed):
                    return types.MethodType(stored, this)
            Hook.unknown()
            _use_fields(this)
            return getattr(owner, name)
        if (value := _step(owner, ATTRIBUTE, name)) is _FAILED:
            return getattr(Hook.used(owner), name)
        if not trace.is_computed(value):
            return value
        getter = _method(owner, name)
        if getter and instrumented(getter, Hook):
            return _call(getter, owner)
        return getattr(Hook.used(owner), name)


class _Items:
    """Records the item that is read from it."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __getitem__(self, key: Any) -> Any:
        container = self._container
        if _is_plain_key(key) and (value := _step(container, ITEM, key)) is not _FAILED:
            return value
        if (method := _method(container, "__getitem__")) and instrumented(method, Hook):
            return _call(method, container, key)
        return dispatch.indexed(Hook.used(container))[key]


def _is_plain_key(key: Any) -> bool:
    if type(key) is slice:
        return all(map(is_atom, (key.start, key.stop, key.step)))
    return all(map(_is_plain_key, key)) if type(key) is tuple else is_atom(key)


def _call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Makes a call from instrumented code."""
    if not (recorders := open_recorders()):
        return dispatch.callee(function)(*arguments, **keywords)
    if (function is len or function is isinstance) and arguments and _watching(arguments[0]):
        if function is isinstance or _step(arguments[0], LENGTH, None) is not _FAILED:
            return function(*arguments, **keywords)  # Each step records its value's type.
        if (method := _method(arguments[0], "__len__")) and instrumented(method, Hook):
            return _call(method, *arguments).__index__()
    if (effect := effect_of(function)) is None:
        function, arguments = _unbound(function, arguments)
        effect = effect_of(function)
    if cached_function(function) is not None:
        _field(function, "__wrapped__")
        return Hook.unknown(function)(*arguments, **keywords)
    is_known = effect is Effect.READS or instrumented(function, Hook) is not None
    # While the outer calls are on trial, this one may turn out the better to store.
    is_on_trial = all([each.wanted is None and not each.is_declared for each in recorders])
    if is_known and is_on_trial and (memoized := dispatch.memoized(function)) is not None:
        return memoized(*arguments, **keywords)
    return perform(function, arguments, keywords)


def _unbound(function: Any, arguments: Arguments) -> tuple[Any, Arguments]:
    """Returns the plain function behind a method or a callable object, with all its arguments."""
    if type(function) is types.MethodType:
        this = _field(function, "__self__")
        inner = _field(function, "__func__")
        is_followed = instrumented(inner, Hook) or cached_function(inner)
        return (inner, (this, *arguments)) if is_followed else (function, arguments)
    if type(function) is functools.partial and not (_watching(function) or function.keywords):
        return function.func, (*function.args, *arguments)
    is_object = not issubclass(type(function), type | types.FunctionType)
    if is_object and (method := _method(function, "__call__")) and instrumented(method, Hook):
        return method, (function, *arguments)
    return function, arguments


def perform(function: Any, arguments: Arguments, keywords: Keywords) -> Any:
    """Calls a function under the open recorders, of which there is at least one."""
    recorders = open_recorders()
    effect = effect_of(function)
    if effect is not None or (code := instrumented(function, Hook)) is None:
        return _call_library(function, arguments, keywords, effect, dispatch.unmemoized(function))
    for recorder in recorders:
        is_traced = id(function) in recorder.numbers or function.__code__ in recorder.codes
        if not (is_traced or recorder.is_declared):
            recorder.close()  # It is a method of an object that was unpickled, say.
        recorder.codes |= code.inner_codes
        if id(function) in recorder.numbers:
            recorder.modules.setdefault(id(function.__globals__), function)
    _enclosed(function)
    return _run(code, function, _unpacked(function, arguments, keywords), keywords)


def _run(code: Instrumented, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
    recorders = RECORDERS.get()
    for recorder in recorders:
        recorder.depth += 1
        recorder.events += 1
    try:
        return dispatch.twin_of(function, code.recording)(*arguments, **keywords)
    finally:
        for recorder in recorders:
            recorder.depth -= 1


def _enclosed(function: types.FunctionType) -> list[Any]:
    """Records the closure and the defaults of a function, and returns their values."""
    found = [_step(function, CELL, place) for place in range(len(function.__closure__ or ()))]
    for name in ("__defaults__", "__kwdefaults__"):
        if defaults := getattr(function, name):
            _step(function, ATTRIBUTE, name)
            keys = defaults if type(defaults) is dict else range(len(defaults))
            found += [_step(defaults, ITEM, key) for key in keys]
    return found


def _unpacked(function: types.FunctionType, arguments: Arguments, keywords: Keywords) -> Arguments:
    """Uses what goes into `*args` or `**kwargs`, where the hooks cannot follow it."""
    code = function.__code__
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    keywords.update({name: Hook.used(keywords[name]) for name in keywords.keys() - named})
    return (*arguments[: code.co_argcount], *map(Hook.used, arguments[code.co_argcount :]))


def _call_library(
    function: Any,
    arguments: Arguments,
    keywords: Keywords,
    effect: Effect | None,
    stand_in: Callable[..., Any],
) -> Any:
    """Calls code that is not instrumented. `stand_in` does what `function` does."""
    if not (recorders := open_recorders()):
        return stand_in(*arguments, **keywords)
    given = [*arguments, *keywords.values()]
    callbacks = [each for each in given if callable(each) and not isinstance(each, type)]
    if effect is None or any(effect_of(each) is not Effect.PURE for each in callbacks):
        Hook.unknown()
        _before_unknown_call(function, arguments, keywords)
    elif effect is not Effect.PURE:
        _before_reading(function, arguments, keywords, effect)
    if type(function) in _BOUND and _watching(function):
        receiver = _field(function, "__self__")
        if not is_atom(receiver) and (copied := Hook.used(receiver)) is not receiver:
            stand_in = getattr(copied, function.__name__)
    elif effects.declaration_of(function) is None:
        Hook.used(function)
    arguments = tuple(map(Hook.used, arguments)) if effect else arguments
    keywords = {name: Hook.used(each) for name, each in keywords.items()} if effect else keywords
    for recorder in recorders:
        recorder.events += 2
    with _unrecorded():
        return stand_in(*arguments, **keywords)


def _before_reading(
    function: Any, arguments: Arguments, keywords: Keywords, effect: Effect
) -> None:
    try:
        path = effects.file_argument(function, arguments, keywords)
    except ValueError:
        Hook.unknown()
        return
    if path is None:
        return
    version = file_version(path)
    if version is None or (not version and effect is Effect.READS):
        Hook.unknown()
        return
    for recorder in open_recorders():
        recorder.depend_on(path, version)


def _before_unknown_call(function: Any, arguments: Arguments, keywords: Keywords) -> None:
    """For a declared function: takes the call to depend on all that it is given."""
    if not (recorders := open_recorders()):
        return
    if effects.is_unrepeatable(function, arguments, keywords):
        raise Draws(getattr(function, "__qualname__", ""))
    given = [*arguments, *keywords.values()]
    names = None
    if type(function) is types.FunctionType:
        given += _enclosed(function)
        if arguments and is_users_module(function.__globals__.get("__name__")):
            names = names_used(types.MethodType(function, arguments[0]))
    for value in given:
        _use_fields(value, names if arguments and value is arguments[0] else None)
        is_path = isinstance(value, os.PathLike) or (type(value) is str and len(value) < 4096)
        if is_path and os.path.isfile(value) and (version := file_version(value)):
            for recorder in recorders:
                recorder.depend_on(os.fspath(value), version)


def _use_fields(value: Any, names: frozenset[str] | None = None) -> None:
    """Uses a value. One of the user's objects goes by its attributes, so each can be ignored."""
    fields = instance_dict(value) if is_users_module(module_of(value)) else {}
    if not fields or isinstance(value, list | tuple | dict):
        Hook.used(value)
    else:
        for name in [name for name in fields if names is None or name in names]:
            Hook.used(value if (field := _step(value, ATTRIBUTE, name)) is _FAILED else field)


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    outer = RECORDERS.get()
    try:
        RECORDERS.set(())
        yield
    finally:
        RECORDERS.set(outer)
