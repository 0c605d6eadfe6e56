"""Timing each of a dataset's transforms, while the dataset runs as written."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter

from torch.nn import ModuleDict, ModuleList

from stoker._types import UserObject
from stoker.loader.extension import innermost

_ATTRIBUTES = ("transform", "target_transform", "transforms")
_CHAINS = ("Compose",)


class TimedCall:
    """Wraps a function, and adds up the time of its calls."""

    def __init__(self, function: Callable[..., UserObject]) -> None:
        self.function = function
        self.seconds = 0.0

    def __call__(self, *arguments: UserObject, **keywords: UserObject) -> UserObject:
        start = perf_counter()
        try:
            return self.function(*arguments, **keywords)
        finally:
            self.seconds += perf_counter() - start

    def __getattr__(self, name: str) -> UserObject:
        return getattr(object.__getattribute__(self, "function"), name)

    @property
    def name(self) -> str:
        """The name of the function, or of its class."""
        return getattr(self.function, "__name__", type(self.function).__name__)


def _is_single(step: UserObject) -> bool:
    """Returns whether `step` is one transform, not a container that the dataset may loop over."""
    is_pair = type(step).__name__ == "StandardTransform"
    return callable(step) and not is_pair and not isinstance(step, ModuleList | ModuleDict)


@contextlib.contextmanager
def timing_transforms(dataset: UserObject) -> Iterator[list[TimedCall]]:
    """Wraps each of the dataset's transforms in a `TimedCall`, for the length of the block."""
    timed_calls: list[TimedCall] = []
    with contextlib.ExitStack() as undo:

        def replace(holder: UserObject, keys: Iterable[UserObject]) -> None:
            for key in keys:
                if type(step := holder[key]) is TimedCall:
                    continue
                steps = (
                    getattr(step, "transforms", None) if type(step).__name__ in _CHAINS else step
                )
                if type(steps) is list:
                    replace(steps, range(len(steps)))
                elif _is_single(step):
                    undo.callback(holder.__setitem__, key, step)
                    timed = TimedCall(step)
                    holder[key] = timed
                    timed_calls.append(timed)

        for part in innermost(dataset):
            fields = getattr(part, "__dict__", {})
            replace(fields, [name for name in _ATTRIBUTES if name in fields])
        yield timed_calls
