"""Recording a call of code that is not instrumented: its arguments, and the files that it reads."""

import os
import types
from collections.abc import Callable, Iterable
from typing import Any

from stoker.objects.references import is_users_module, names_used
from stoker.planning.attributes import instance_dict, module_of
from stoker.planning.caching import effects
from stoker.planning.caching.effects import Effect, effect_of
from stoker.planning.caching.recording import (
    FAILED,
    Arguments,
    Keywords,
    enclosed,
    field,
    open_recorders,
    step,
    unknown,
    unrecorded,
    used,
    watching,
)
from stoker.planning.caching.summaries import holds_users_objects, is_atom
from stoker.planning.caching.trace import (
    ATTRIBUTE,
)
from stoker.planning.caching.versions import file_version

_BOUND = (types.MethodType, types.BuiltinMethodType)


class Draws(RuntimeError):
    """A call draws a random number. The message names the call."""


def call_library(
    function: Any,
    arguments: Arguments,
    keywords: Keywords,
    effect: Effect | None,
    stand_in: Callable[..., Any],
) -> Any:
    """Calls code that is not instrumented. `stand_in` does what `function` does."""
    if not (recorders := open_recorders()):
        return stand_in(*arguments, **keywords)
    given = [*arguments, *_with_members(keywords.values())]
    callbacks = [each for each in given if callable(each) and not isinstance(each, type)]
    if effect is None or any(effect_of(each) is not Effect.PURE for each in callbacks):
        unknown()
        _before_unknown_call(function, arguments, keywords)
    elif effect is not Effect.PURE:
        _before_reading(function, arguments, keywords, effect)
    is_listed = effects.declaration_of(function) is not None
    if not is_listed and type(function) in _BOUND and watching(function):
        receiver = field(function, "__self__")
        if not is_atom(receiver) and (copied := used(receiver)) is not receiver:
            stand_in = getattr(copied, function.__name__)
    elif not is_listed:
        used(function)
    arguments = tuple(map(used, arguments)) if effect else arguments
    keywords = {name: used(each) for name, each in keywords.items()} if effect else keywords
    for recorder in recorders:
        recorder.note_library_call()
    with unrecorded():
        result = stand_in(*arguments, **keywords)
    declaration = effects.declaration_of(function)
    if declaration and declaration.name in effects.UNPICKLING and holds_users_objects(result):
        unknown()  # Their properties and operators would run unseen.
    return result


def _with_members(values: Iterable[Any]) -> list[Any]:
    """Returns the values, and the members of the short containers among them."""
    found = [*values]
    for value in found.copy():
        if type(value) in (list, tuple, dict) and len(value) <= 256:
            found += value.values() if type(value) is dict else value
    return found


def _before_reading(
    function: Any, arguments: Arguments, keywords: Keywords, effect: Effect
) -> None:
    try:
        path = effects.file_argument(function, arguments, keywords)
    except ValueError:
        unknown()
        return
    if path is None:
        return
    version = file_version(path)
    if version is None or (not version and effect is Effect.READS):
        unknown()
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
        given += enclosed(function)
        if arguments and is_users_module(function.__globals__.get("__name__")):
            names = names_used(types.MethodType(function, arguments[0]))
    for value in given:
        use_fields(value, names if arguments and value is arguments[0] else None)
    for value in _with_members(given):
        is_path = isinstance(value, os.PathLike) or (type(value) is str and len(value) < 4096)
        if is_path and os.path.isfile(value) and (version := file_version(value)):
            for recorder in recorders:
                recorder.depend_on(os.fspath(value), version)


def use_fields(value: Any, names: frozenset[str] | None = None) -> None:
    """Uses a value. One of the user's objects goes by its attributes, so each can be ignored."""
    fields = instance_dict(value) if is_users_module(module_of(value)) else {}
    if not fields or isinstance(value, list | tuple | dict):
        used(value)
    else:
        for name in [name for name in fields if names is None or name in names]:
            used(value if (held := step(value, ATTRIBUTE, name)) is FAILED else held)
