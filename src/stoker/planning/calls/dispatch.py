"""Deciding what a call in the dataset's code really calls: a rule, rewritten code, or itself."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from stoker import _torch
from stoker.fetching import collation
from stoker.fetching.config import FetchSpec
from stoker.planning.attributes import class_attribute, module_of
from stoker.planning.calls.rewriting import with_hook
from stoker.planning.reading import is_read
from stoker.transport.pool import Pool

#: What a rule returns to have the original called. It must have had no effect.
DECLINED: Any = object()
#: A quicker function with the same arguments, results and effects, or one that returns `DECLINED`.
Rule = Callable[..., Any]

# How many calls in a row may reach no rule before a function is left alone: at first, and once
# one call has.
_FIRST_TRIES = 12
_LATER_TRIES = 256
# Long loops call their methods, none of which has a rule.
_BUILTINS = frozenset({str, list, tuple, dict})

#: Set while a batch is made. A thread that the user's code starts has none.
ACTIVE: "ContextVar[Dispatcher | None]" = ContextVar("dispatcher", default=None)


class Memoizing(Protocol):
    """Answers some calls from the cache."""

    def stand_in(self, function: Any) -> Callable[..., Any] | None:
        """Returns what to call in the place of `function`, or None to leave the call alone."""


class Opening(Protocol):
    """The rule for an `Image.open` whose image is only converted."""

    original: Any

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any: ...

    def load(self, image: Any) -> bool:
        """Loads an opened file without decoding it yet. Returns False if it has done nothing."""


def callee(function: Any) -> Any:
    """Returns what `memoized` or else `unmemoized` returns."""
    if type(function) is types.BuiltinMethodType and type(function.__self__) in _BUILTINS:
        return function
    dispatcher = ACTIVE.get()
    return function if dispatcher is None else dispatcher.callee(function)


def opener(function: Any) -> Any:
    """Like `callee`, for an `Image.open` or an `image.load()` that `single_use` has found."""
    dispatcher = ACTIVE.get()
    if dispatcher is None or (rule := dispatcher.opening) is None:
        return callee(function)
    if function is rule.original:
        return functools.partial(_apply, rule, function)
    is_known = type(function) is types.MethodType or module_of(function).startswith("stoker.")
    if is_known and getattr(function, "__name__", "") == "load":
        return lambda: load_later(function.__self__) or callee(function)()
    return callee(function)


def load_later(image: Any) -> bool:
    """Stands in for the `load` of an opened file. Returns False if it has done nothing."""
    dispatcher = ACTIVE.get()
    if dispatcher is None or dispatcher.opening is None or not dispatcher.opening.load(image):
        return False
    dispatcher.count_hit()
    return True


def memoized(function: Any) -> Callable[..., Any] | None:
    """Returns what answers the calls of `function` from the cache, if anything does."""
    memoizer = (dispatcher := ACTIVE.get()) and dispatcher.memoizer
    return memoizer.stand_in(function) if memoizer else None


def unmemoized(function: Any) -> Any:
    """Returns the rule for `function` if it has one, and else what `followed` returns."""
    dispatcher = ACTIVE.get()
    return function if dispatcher is None else dispatcher.unmemoized(function)


def count_hit() -> None:
    """Notes that a rule or the cache has served a call."""
    if dispatcher := ACTIVE.get():
        dispatcher.count_hit()


def followed(function: Any) -> Any:
    """Returns `function` with rules for the calls that it makes, but not for itself."""
    dispatcher = ACTIVE.get()
    return function if dispatcher is None else dispatcher.followed(function)


def indexed(container: Any) -> Any:
    """Returns what to subscript in the place of `container`."""
    if type(container) in _BUILTINS:
        return container
    method = class_attribute(type(container), "__getitem__")
    if type(method) is not types.FunctionType or (other := callee(method)) is method:
        return container
    return _Subscriptable(types.MethodType(other, container))


def for_collation(spec: FetchSpec) -> FetchSpec:
    """Returns the spec with rules for the calls that a `collate_fn` of the user's makes."""
    if collation.is_default(collate_fn := spec.collate_fn):
        return spec
    return dataclasses.replace(spec, collate_fn=lambda samples: callee(collate_fn)(samples))


def rewritten_code(function: types.FunctionType) -> types.CodeType | None:
    """Returns the code that runs in the function's place, or None if it is not looked into."""
    return with_hook(function, Hook) if is_read(function) else None


class Hook:
    """What rewritten code holds. It has no state, as the collector does not look into code."""

    callee = staticmethod(callee)
    opener = staticmethod(opener)
    indexed = staticmethod(indexed)


class _Subscriptable:
    """Has a function as its `__getitem__`, with no frame in between."""

    __slots__ = ("__getitem__",)

    def __init__(self, method: Callable[[Any], Any]) -> None:
        self.__getitem__ = method


@dataclasses.dataclass(slots=True)
class _Entry:
    """What is known of one function's code."""

    #: Held so that its `id` stays its own.
    original: types.CodeType
    rewritten: types.CodeType | None
    #: How many more calls are rewritten, unless one reaches a rule.
    tries: int = _FIRST_TRIES


class Dispatcher:
    """Applies one worker's rules in one epoch."""

    def __init__(self, rules: list[tuple[Any, Rule]], opening: Opening | None, pool: Pool) -> None:
        """Each rule comes after what it stands in for."""
        self._rules = _by_identity(rules)
        #: Where a rule may put a whole batch.
        self.pool = pool
        self.memoizer: Memoizing | None = None
        self.opening = opening
        #: By the `id` of the original code, and in `_running` by that of the rewritten code.
        self._entries: dict[int, _Entry] = {}
        self._running: dict[int, _Entry] = {}
        #: How many calls a rule has answered.
        self.hits = 0
        #: Whether a function with few tries left has been called since the last hit.
        self._is_running_out = False

    def callee(self, function: Any) -> Any:
        """Returns the memoizer's stand-in for `function` if it has one, or else `unmemoized`."""
        if self.memoizer is not None and (stand_in := self.memoizer.stand_in(function)):
            return stand_in
        return self._rules.get(id(function)) or self.followed(function)

    def unmemoized(self, function: Any) -> Any:
        """Returns the rule for `function` if it has one, and else what `followed` returns."""
        return self._rules.get(id(function)) or self.followed(function)

    def followed(self, function: Any) -> Any:
        """Returns `function` with rules for the calls that it makes, but not for itself."""
        kind = type(function)
        if kind is types.FunctionType:
            return self._rewritten(function)
        if kind is types.MethodType:
            inner = self.callee(function.__func__)
            return function if inner is function.__func__ else kind(inner, function.__self__)
        if kind is functools.partial:
            inner = self.callee(function.func)
            is_same = inner is function.func
            return function if is_same else kind(inner, *function.args, **function.keywords)
        if issubclass(kind, torch.nn.Module) and _torch.is_modules_call(kind):
            return functools.partial(_call_module, function)
        method = class_attribute(kind, "__call__")
        if type(method) is not types.FunctionType or (inner := self.callee(method)) is method:
            return function
        return types.MethodType(inner, function)

    def count_hit(self) -> None:
        """Notes that a rule has answered, which makes each function on the way worth rewriting."""
        self.hits += 1
        if not self._is_running_out:
            return
        self._is_running_out = False
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None:
            if entry := self._running.get(id(frame.f_code)):
                entry.tries = _LATER_TRIES
            frame = frame.f_back

    def _rewritten(self, function: types.FunctionType) -> types.FunctionType:
        code = function.__code__
        if (entry := self._entries.get(id(code))) is None:
            entry = _Entry(code, rewritten_code(function))
            self._entries[id(code)] = entry
            self._running[id(entry.rewritten)] = entry
        if entry.rewritten is None or not entry.tries:
            return function
        entry.tries -= 1
        self._is_running_out |= entry.tries < _LATER_TRIES // 2
        return twin_of(function, entry.rewritten)


def twin_of(function: types.FunctionType, code: types.CodeType) -> types.FunctionType:
    """Returns a function with other code, and with the defaults that `function` has now."""
    twin = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__qualname__ = function.__qualname__
    return twin


def _by_identity(rules: list[tuple[Any, Rule]]) -> dict[int, Callable[..., Any]]:
    return {id(original): functools.partial(_apply, rule, original) for original, rule in rules}


def _apply(rule: Rule, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if (result := rule(*arguments, **keywords)) is DECLINED:
        return followed(original)(*arguments, **keywords)
    count_hit()
    return result


def _call_module(module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    function = callee(module.forward) if _torch.only_calls_forward(module) else module
    return function(*arguments, **keywords)
