"""Random draws for fused stages. torch makes every one, so its arithmetic is never imitated."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode


class Dice(Protocol):
    """Each method uses one word of the generator for each image."""

    def below(self, limit: int) -> Any:
        """`torch.randint(0, limit)`."""

    def uniform(self, low: float, high: float) -> Any:
        """`torch.empty(1).uniform_(low, high)`."""


class OneAtATime:
    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        with torch.inference_mode(False):  # They are written to outside the caller's mode too.
            self._int = torch.empty(1, dtype=torch.int64, device="cpu")
            self._float = torch.empty(1, dtype=torch.float32, device="cpu")
        #: How many draws have been taken.
        self.taken = 0

    def below(self, limit: int) -> Any:
        self.taken += 1
        return self._int.random_(0, limit, generator=self.generator).item()

    def uniform(self, low: float, high: float) -> Any:
        self.taken += 1
        return self._float.uniform_(low, high, generator=self.generator).item()

    def log_uniform(self, low: float, high: float) -> float:
        self.taken += 1
        return float(self._float.uniform_(low, high, generator=self.generator).exp_().item())


class WholeBatch:
    """For `count` images that each take `draws` draws, one image after another.

    The batch's words form a table with a column a draw. Each call replays the whole table in its
    own distribution and keeps its column, so the generator ends where torch would leave it.
    """

    def __init__(self, generator: torch.Generator, count: int, draws: int) -> None:
        self._generator = generator
        self._shape = count, draws
        self._start = generator.get_state() if draws > 1 else None
        self._column = -1
        self._tables: dict[tuple[float, ...], Any] = {}

    def below(self, limit: int) -> Any:
        return self._next(torch.Tensor.random_, torch.int64, limit)

    def uniform(self, low: float, high: float) -> Any:
        return self._next(torch.Tensor.uniform_, torch.float32, low, high).astype(float)

    def _next(self, fill: Callable[..., Any], dtype: torch.dtype, *limits: float) -> Any:
        self._column += 1
        if limits not in self._tables:
            if self._tables and self._start is not None:
                self._generator.set_state(self._start)
            table = torch.empty(self._shape, dtype=dtype, device="cpu")
            self._tables[limits] = fill(table, *limits, generator=self._generator).numpy()
        return self._tables[limits][:, self._column]


class DrawingFrom(TorchFunctionMode):
    """Makes torchvision's own transforms draw from `generator`, in this thread alone."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("rand", "randint", "randperm", "uniform_"):
            kwargs = {**(kwargs or {}), "generator": self._generator}
        return func(*args, **(kwargs or {}))
