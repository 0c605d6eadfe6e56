"""Deciding how often a worker does costly bookkeeping."""

from collections.abc import Container

# The share of a worker's time that each kind of bookkeeping may take.
_SHARE = 0.01
# Seconds that are too few to matter, a few times an epoch.
_NEGLIGIBLE = 1e-3


class Schedule:
    """Makes a piece of bookkeeping due once the batches since it last ran took 100 times as long.

    If it costs next to nothing, it is also due after each of the batches that are numbered in
    `early`.
    """

    def __init__(self, early: Container[int]) -> None:
        self._early = early
        self._batches = 0
        self._earned = 0.0
        self._cost = 0.0

    @property
    def allowance(self) -> float:
        """The seconds that the bookkeeping may take now."""
        return max(self._earned, _NEGLIGIBLE)

    def is_due(self, seconds: float) -> bool:
        """Counts a batch that took `seconds`, and returns whether the bookkeeping should run."""
        self._batches += 1
        self._earned += seconds * _SHARE
        is_early = self._batches in self._early and self._cost < 2 * _NEGLIGIBLE
        return is_early or self._earned >= self._cost

    def note_done(self, seconds: float) -> None:
        """Records that the bookkeeping ran, and took `seconds`."""
        self._cost = seconds
        self._earned = 0.0

    def note_too_costly(self, seconds: float) -> None:
        """Records that it was given up after `seconds`, as it needed more than its allowance."""
        self._cost = max(2 * self.allowance, seconds)
