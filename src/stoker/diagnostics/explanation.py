"""What `DataLoader.explain()` returns."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Level = Literal["full", "partial", "none"]

_VERDICTS = {"full": "fully compiled", "partial": "partly compiled", "none": "not compiled"}


class Step(NamedTuple):
    what: str
    how: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a loader makes its batches. Print it, or test `level`.

    `level` is `"full"` when none of the user's code runs, `"partial"` when some does beside
    compiled steps, and `"none"` when the dataset is called as torch calls it.
    """

    level: Level
    _subject: str
    _place: str
    _steps: tuple[Step, ...]

    def __repr__(self) -> str:
        width = min(max(len(step.what) for step in self._steps), 56)
        lines = [f"{self._subject}: {_VERDICTS[self.level]}, {self._place}"]
        lines += [f"  {step.what:<{width}}   {step.how}" for step in self._steps]
        return "\n".join(lines)
