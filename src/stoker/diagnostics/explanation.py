"""What `DataLoader.explain()` returns."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Level = Literal["full", "partial", "none"]

_VERDICTS = {"full": "fully compiled", "partial": "partly compiled", "none": "not compiled"}


class Step(NamedTuple):
    """One line of an explanation: a part of the work, and how it is run."""

    what: str
    how: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a loader makes its batches, as `DataLoader.explain()` returns it. It prints its steps.

    Attributes:
        level: `"full"` when none of the user's code runs, `"partial"` when some does beside
            compiled steps or in `worker_init_fn`, and `"none"` when the dataset is called as torch
            calls it. Collation and transport are Stoker's at every level.

    Example:
        >>> DataLoader(TensorDataset(torch.zeros(8, 2)), batch_size=4).explain().level
        'full'
    """

    level: Level
    _subject: str
    _placement: str
    _steps: tuple[Step, ...]
    #: With a `cache=`, an estimate of the budget that would hold all of the repeatable work.
    _cache_bytes: int = 0

    __module__ = "stoker"

    def __repr__(self) -> str:
        width = min(max(len(step.what) for step in self._steps), 56)
        lines = [f"{self._subject}: {_VERDICTS[self.level]}, {self._placement}"]
        lines += [f"  {step.what:<{width}}   {step.how}" for step in self._steps]
        return "\n".join(lines)
