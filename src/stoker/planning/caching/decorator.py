"""`cached`, with which the user declares a function's results repeatable."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from stoker.planning.caching.memoizer import ACTIVE
from stoker.planning.calls.survey import CACHED_MARK

P = ParamSpec("P")
T = TypeVar("T")


def cached(function: Callable[P, T]) -> Callable[P, T]:
    """Declares that a function's or a method's result depends on its arguments alone.

    When a loader with `cache=` calls it, the result is kept in that loader's cache, for all
    workers, epochs and ranks. Anywhere else the function is simply called. Each call returns a new
    copy, so the caller may change it in place.

    A result is made again if an attribute that the function read has changed, or a file whose path
    it passed to a call. A stored result skips the function's side effects.

    Args:
        function: A function that draws no random number, and whose result can be pickled. If it
            breaks either rule, a loader with a cache raises an error that names it.

    Raises:
        TypeError: If `function` is a generator, a coroutine, a class or not callable.

    Example:
        >>> class Squares(Dataset):
        ...     def __len__(self):
        ...         return 4
        ...
        ...     @cached
        ...     def square(self, index):
        ...         return torch.tensor(index**2)
        ...
        ...     def __getitem__(self, index):
        ...         return self.square(index) + torch.rand(())
        >>> loader = DataLoader(Squares(), batch_size=2, cache="1MB")
        >>> for epoch in range(2):
        ...     batches = list(loader)
        >>> loader.stats().cache_hits
        4
    """
    if isinstance(function, staticmethod | classmethod | property):
        raise TypeError(f"@stoker.cached should come below @{type(function).__name__}")
    suspends = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if not callable(function) or isinstance(function, type) or any(f(function) for f in suspends):
        raise TypeError(f"@stoker.cached is for a function that returns a value, not {function!r}")

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        return _call(function, arguments, keywords)

    vars(wrapper)[CACHED_MARK] = function
    return wrapper


def _call(function: Callable[..., T], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> T:
    if (memoizer := ACTIVE.get()) is None:
        return function(*arguments, **keywords)
    result: T = memoizer.call_declared(function, arguments, keywords)
    return result
