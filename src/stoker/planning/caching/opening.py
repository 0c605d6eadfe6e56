"""Opening an image and converting it as one call, since an open file cannot be stored."""

import functools
import io
import pathlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker.planning.caching.effects import Effect, declare
from stoker.planning.caching.recording import IS_IN_LIBRARY
from stoker.planning.calls import dispatch

_PATHS = (str, pathlib.PosixPath, pathlib.WindowsPath)


def open_and_convert(source: Any, *arguments: Any, **keywords: Any) -> Any:
    """`Image.open(source).convert(...)` as one call, whose result can be stored."""
    with dispatch.unmemoized_opener(sys.modules["PIL.Image"].open)(source) as image:
        return image.convert(*arguments, **keywords)


def open_later(*arguments: Any, **keywords: Any) -> Any:
    """Stands in for an `Image.open` whose image is converted before any other call is made."""
    original = sys.modules["PIL.Image"].open
    if arguments and type(arguments[0]) is io.BufferedReader and not IS_IN_LIBRARY.get():
        return dispatch.unmemoized(original)(*arguments, **keywords)  # See `pixels`.
    if len(arguments) != 1 or keywords or type(arguments[0]) not in _PATHS:
        return dispatch.unmemoized_opener(original)(*arguments, **keywords)
    return _Unopened(functools.partial(open_and_convert, *arguments))


@dataclass
class _Unopened:
    """Has the little of an opened image that its one use needs."""

    convert: Callable[..., Any]

    def __enter__(self) -> "_Unopened":
        return self

    def __exit__(self, *error: object) -> None:
        pass


declare(open_and_convert, "PIL.Image.open", Effect.READS)
