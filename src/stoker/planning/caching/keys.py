"""Where in the store a call's entry goes.

A key has the function and the values of its arguments, but only the ordinal of an object such as
`self`. What the call reads from that object is in the entry's trace. So a changed attribute leads
to the same key, and the new entry takes the room of the old.
"""

import marshal
import numbers
import types
from typing import Any, NamedTuple

from stoker.planning.caching.cache import Cache, Inventory
from stoker.planning.caching.recorder import LIMITS
from stoker.planning.caching.summaries import DATA, Limits, Summariser, Unreadable, is_atom

# A larger argument is most likely a sample on its way, which the caller's snapshot covers.
_SMALL = Limits(objects=64, array_bytes=1024)


class Key(NamedTuple):
    """The key of a call of a `@cached` function."""

    data: bytes
    #: Whether it tells the function and its objects from all others, whatever they hold.
    is_identified: bool


class Keys:
    """Makes one worker's keys in one epoch."""

    def __init__(self, cache: Cache, inventory: Inventory, summariser: Summariser) -> None:
        self._cache = cache
        self._inventory = inventory
        self._summariser = summariser

    def of_call(
        self,
        function: Any,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        *,
        has_drawn: bool,
    ) -> bytes | None:
        """Returns None for a call that is unlikely to come again, or has a large argument."""
        values = [*arguments, *keywords.values()]
        if has_drawn and not self._could_repeat(values):
            return None
        try:
            return self._joined(function, [self._part(each, _SMALL) for each in values], keywords)
        except Unreadable:
            return None

    def of_declared(
        self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Key | None:
        """Returns None if an argument cannot be told from others of its type."""
        try:
            parts = [self._part(each, LIMITS[True]) for each in (*arguments, *keywords.values())]
        except Unreadable:
            return None
        has_closure = type(function) is not types.FunctionType or function.__closure__
        is_identified = not has_closure or id(function) in self._inventory.ordinals
        return Key(self._joined(function, parts, keywords), is_identified)

    def _joined(self, function: Any, parts: list[Any], keywords: dict[str, Any]) -> bytes:
        if type(function) is types.FunctionType:
            name = [function.__qualname__, function.__code__.co_firstlineno]
        else:
            name = self._summariser.shallow(function)
        has_path = any([type(part) is str for part in parts])
        salt = b"" if has_path else self._cache.salt
        ordinal = self._inventory.ordinals.get(id(function), 0)
        return marshal.dumps([name, ordinal, parts, [*keywords], salt], 2)

    def _part(self, value: Any, limits: Limits) -> Any:
        if is_atom(value):
            return self._summariser.shallow(value)
        ordinal = self._inventory.ordinals.get(id(value))
        if ordinal is None or type(value) in DATA:
            try:
                summary = self._summariser.deep(
                    value, limits if ordinal is None else _SMALL, is_held=False
                )
                if not summary.is_partial:
                    return [summary.content]
            except Unreadable:
                pass
        if ordinal is None:
            raise Unreadable
        return [self._summariser.shallow(value), ordinal]

    def _could_repeat(self, values: list[Any]) -> bool:
        """Returns whether, after a draw, these are no more than names and one index."""
        others = [each for each in values if not isinstance(each, str | bool | None)]
        numeric = [
            each for each in others if type(each) in DATA or isinstance(each, numbers.Number)
        ]
        if len(numeric) != 1:
            return not numeric
        return (
            isinstance(numeric[0], numbers.Integral) and 0 <= int(numeric[0]) < self._cache.samples
        )
