"""Where a sample's time goes when the dataset runs as written, down to each transform."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

from torch.nn import ModuleDict, ModuleList

from stoker.planning.recognisers import innermost

_ATTRIBUTES = ("transform", "target_transform", "transforms")
_CHAINS = ("Compose",)


class TimedCall:
    """Stands in for a function, and adds up its time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.seconds = function, 0.0

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        start = perf_counter()
        try:
            return self.function(*arguments, **keywords)
        finally:
            self.seconds += perf_counter() - start

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "function"), name)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def _is_single(step: Any) -> bool:
    """The dataset may loop over a container of transforms, which a clock could not stand for."""
    is_pair = type(step).__name__ == "StandardTransform"
    return callable(step) and not is_pair and not isinstance(step, ModuleList | ModuleDict)


@contextlib.contextmanager
def timing_transforms(dataset: Any) -> Iterator[list[TimedCall]]:
    """Put a clock in the place of each of the dataset's transforms, for the length of the block."""
    clocks: list[TimedCall] = []
    with contextlib.ExitStack() as undo:

        def replace(holder: Any, keys: Iterable[Any]) -> None:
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
                    holder[key] = clock = TimedCall(step)
                    clocks.append(clock)

        for part in innermost(dataset):
            fields = getattr(part, "__dict__", {})
            replace(fields, [name for name in _ATTRIBUTES if name in fields])
        yield clocks
