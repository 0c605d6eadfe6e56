"""What instrumented code calls. It tells the open recorders, and then does what the code meant."""

import functools
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from stoker.objects.references import is_users_module
from stoker.planning.attributes import class_attribute
from stoker.planning.caching import trace
from stoker.planning.caching.effects import Effect, effect_of
from stoker.planning.caching.instrumenting import Instrumented, instrumented
from stoker.planning.caching.library_calls import call_library, use_fields
from stoker.planning.caching.recording import (
    FAILED,
    RECORDERS,
    Arguments,
    Keywords,
    enclosed,
    field,
    method_of,
    open_recorders,
    step,
    unknown,
    used,
    watching,
)
from stoker.planning.caching.summaries import is_atom
from stoker.planning.caching.trace import (
    ATTRIBUTE,
    HAS_ATTRIBUTE,
    HAS_ITEM,
    ITEM,
    LENGTH,
    PART,
)
from stoker.planning.calls import dispatch
from stoker.planning.calls.survey import cached_function

#: The live variables for the function that is about to go on from a boundary.
RESTORED: ContextVar[dict[str, Any]] = ContextVar("restored")

_REST: ContextVar[Callable[[], Any] | None] = ContextVar("rest", default=None)


class Hook(dispatch.Hook):
    """What instrumented code holds."""

    used = staticmethod(used)
    unknown = staticmethod(unknown)

    @staticmethod
    def outer(value: Any, name: str) -> Any:
        """Is shown each global that the code reads."""
        names = sys._getframe(1).f_globals
        for recorder in open_recorders() if names.get(name, FAILED) is value else ():
            recorder.note(recorder.modules.get(id(names)), trace.GLOBAL, name, value)
        return value

    @staticmethod
    def attributes(owner: Any) -> Any:
        """Returns what to read an attribute from."""
        this = owner.__self__ if issubclass(type(owner), super) else owner
        return _Attributes(owner) if watching(this) else owner

    @staticmethod
    def items(container: Any) -> Any:
        """Returns what to subscript."""
        return _Items(container) if watching(container) else dispatch.indexed(container)

    @staticmethod
    def tested(value: Any) -> Any:
        """Is shown a value whose truth matters."""
        kind = type(value)
        is_always_true = not (hasattr(kind, "__bool__") or hasattr(kind, "__len__"))
        is_sized = kind in (list, tuple, dict) and step(value, LENGTH, None) is not FAILED
        return value if is_always_true or is_sized else used(value)

    @staticmethod
    def changed(owner: Any) -> Any:
        """Is shown an object whose attribute or item is about to be set."""
        if not watching(owner):
            return owner
        unknown()
        return used(owner) if type(owner) in (list, np.ndarray, torch.Tensor) else owner

    @staticmethod
    def members(container: Any) -> Any:
        """Returns what to test with `in`."""
        return _Items(container) if watching(container) else container

    @staticmethod
    def imports(*modules: str) -> None:
        """Is called before an `import`, which is harmless for a library that is loaded."""
        if not all(name in sys.modules and not is_users_module(name) for name in modules):
            unknown()

    @staticmethod
    def callee(function: Any) -> Any:
        """Returns what to call."""
        if not (recorders := open_recorders()):
            return dispatch.callee(function)
        if any([each.is_declared for each in recorders]) or _may_be_known(function):
            return functools.partial(_call, function)
        return dispatch.callee(unknown(function))  # It may look at its caller's frame.

    @staticmethod
    def opener(function: Any) -> Any:
        """Like `callee`, for a call whose result is converted at once."""
        opener = dispatch.opener(function)
        if not open_recorders():
            return opener
        if effect_of(function) is not Effect.READS:
            return Hook.callee(function)

        def open_image(*arguments: Any, **keywords: Any) -> Any:
            return call_library(function, arguments, keywords, Effect.READS, opener)

        return open_image

    @staticmethod
    def split(function: Any, value: Any) -> tuple[Any, Any]:
        """Applies the start of a `Compose` that draws nothing, and returns the rest of it."""
        if type(function).__name__ != "Compose" or (head := step(function, PART, 0)) is FAILED:
            return function, value
        tail = step(function, PART, 1)
        return tail, _call(head, value)

    @staticmethod
    def boundary(number: int) -> bool:
        """Offers the live variables to the frame's recorder. Returns whether to run `rest`."""
        recorders = RECORDERS.get()
        if not recorders or not (recorder := recorders[-1]).is_open or recorder.depth != 1:
            return False
        if recorder.wanted is None or number in recorder.wanted:
            variables = sys._getframe(1).f_locals
            names = sorted(recorder.boundaries[number].live)
            live = {name: variables[name] for name in names if name in variables}
            before = recorder.overhead
            recorder.offer(number, live)
            for outer in recorders[:-1]:
                outer.overhead += recorder.overhead - before
        if not recorder.wanted or number < max(recorder.wanted):
            return False
        recorder.close()
        if open_recorders() or recorder.best is None or recorder.best.boundary != number:
            return False
        assert recorder.continuation is not None
        _REST.set(recorder.continuation(number, live))
        return True

    @staticmethod
    def rest() -> Callable[[], Any] | None:
        """Returns the rest of the call as a hit would run it, which is without these hooks."""
        rest = _REST.get()
        _REST.set(None)
        return rest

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
                if type(stored) is types.FunctionType and method_of(this, name, passed):
                    return types.MethodType(stored, this)
            unknown()
            use_fields(this)
            return getattr(owner, name)
        if (value := step(owner, ATTRIBUTE, name)) is FAILED:
            return getattr(used(owner), name)
        if not trace.is_computed(value):
            return value
        getter = method_of(owner, name)
        if getter and instrumented(getter, Hook):
            return _call(getter, owner)
        return getattr(used(owner), name)


class _Items:
    """Records the item that is read from it."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __getitem__(self, key: Any) -> Any:
        container = self._container
        if _is_plain_key(key) and (value := step(container, ITEM, key)) is not FAILED:
            return value
        if (method := method_of(container, "__getitem__")) and instrumented(method, Hook):
            return _call(method, container, key)
        return dispatch.indexed(used(container))[key]

    def __contains__(self, key: Any) -> bool:
        found = step(self._container, HAS_ITEM, key) if _is_plain_key(key) else FAILED
        return key in used(self._container) if found is FAILED else bool(found)


def _is_plain_key(key: Any) -> bool:
    if type(key) is slice:
        return all(map(is_atom, (key.start, key.stop, key.step)))
    return all(map(_is_plain_key, key)) if type(key) is tuple else is_atom(key)


def _call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Makes a call from instrumented code."""
    if not (recorders := open_recorders()):
        return dispatch.callee(function)(*arguments, **keywords)
    if not keywords and (value := _as_steps(function, arguments)) is not FAILED:
        return value
    if (effect := effect_of(function)) is None:
        function, arguments = _unbound(function, arguments)
        effect = effect_of(function)
    if cached_function(function) is not None:
        field(function, "__wrapped__")
        return unknown(function)(*arguments, **keywords)
    is_known = effect is Effect.READS or instrumented(function, Hook) is not None
    # While the outer calls are on trial, this one may turn out the better to store.
    is_on_trial = all([each.wanted is None and not each.is_declared for each in recorders])
    if is_known and is_on_trial and (memoized := dispatch.memoized(function)) is not None:
        return memoized(*arguments, **keywords)
    return perform(function, arguments, keywords)


def _may_be_known(function: Any) -> bool:
    """Returns False if a call is sure to end the recordings that are not declared."""
    if effect_of(function) or function is getattr or function is hasattr:
        return True
    if type(function) in (types.MethodType, functools.partial):
        return _may_be_known(
            function.__func__ if type(function) is types.MethodType else function.func
        )
    if type(function) is not types.FunctionType:
        function = class_attribute(type(function), "__call__")
    return instrumented(function, Hook) is not None


def _as_steps(function: Any, arguments: Arguments) -> Any:
    """Makes a call that looks at only a part of an outside object. Returns `FAILED` for others."""
    if type(function) is types.BuiltinMethodType and type(function.__self__) is dict:
        if function.__name__ != "get" or len(arguments) not in (1, 2) or not watching(function):
            return FAILED
        items = _Items(field(function, "__self__"))
        return used(items[arguments[0]] if arguments[0] in items else (*arguments, None)[1])
    if not arguments or not watching(owner := arguments[0]):
        return FAILED
    if function is isinstance:  # Each step has recorded its value's type.
        return function(*arguments)
    if function is len and len(arguments) == 1:
        if (method := method_of(owner, "__len__")) and instrumented(method, Hook):
            return _call(method, owner).__index__()
        return step(owner, LENGTH, None)
    is_lookup = (function is hasattr and len(arguments) == 2) or function is getattr
    if is_lookup and len(arguments) in (2, 3) and type(name := arguments[1]) is str:
        if (is_there := step(owner, HAS_ATTRIBUTE, name)) is FAILED or function is hasattr:
            return is_there
        if is_there or len(arguments) == 3:
            return used(getattr(_Attributes(owner), name) if is_there else arguments[2])
    return FAILED


def _unbound(function: Any, arguments: Arguments) -> tuple[Any, Arguments]:
    """Returns the plain function behind a method or a callable object, with all its arguments."""
    if type(function) is types.MethodType:
        this = field(function, "__self__")
        inner = field(function, "__func__")
        is_followed = instrumented(inner, Hook) or cached_function(inner)
        return (inner, (this, *arguments)) if is_followed else (function, arguments)
    if type(function) is functools.partial and not (watching(function) or function.keywords):
        return function.func, (*function.args, *arguments)
    is_object = not issubclass(type(function), type | types.FunctionType)
    if is_object and (method := method_of(function, "__call__")) and instrumented(method, Hook):
        return method, (function, *arguments)
    return function, arguments


def perform(function: Any, arguments: Arguments, keywords: Keywords) -> Any:
    """Calls a function under the open recorders, of which there is at least one."""
    recorders = open_recorders()
    effect = effect_of(function)
    if effect is not None or (code := instrumented(function, Hook)) is None:
        return call_library(function, arguments, keywords, effect, dispatch.unmemoized(function))
    for recorder in recorders:
        is_traced = id(function) in recorder.numbers or function.__code__ in recorder.codes
        if not (is_traced or recorder.is_declared):
            recorder.close()  # It is a method of an object that was unpickled, say.
        recorder.codes |= code.inner_codes
        if id(function) in recorder.numbers:
            recorder.modules.setdefault(id(function.__globals__), function)
    enclosed(function)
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


def _unpacked(function: types.FunctionType, arguments: Arguments, keywords: Keywords) -> Arguments:
    """Uses what goes into `*args` or `**kwargs`, where the hooks cannot follow it."""
    code = function.__code__
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    keywords.update({name: used(keywords[name]) for name in keywords.keys() - named})
    return (*arguments[: code.co_argcount], *map(used, arguments[code.co_argcount :]))
