"""`DataWarning`, its codes, and the functions that issue it."""

import sys
import warnings
from types import FrameType
from typing import Literal

#: Users filter on these, so a code is never renamed. `docs/troubleshooting.md` explains each.
WarningCode = Literal[
    "abandoned-stream",
    "cache-unused",
    "changed-split",
    "concurrency-unused",
    "concurrent-draws",
    "copied-generator",
    "empty-batch",
    "epoch-restarted",
    "exhausted-state",
    "inexact-checkpoint",
    "interrupted-batch",
    "interrupted-sampler",
    "interrupted-workers",
    "late-change",
    "missing-set-epoch",
    "other-rank",
    "padded-ranks",
    "plan-mismatch",
    "repeated-stream",
    "resume-diverged",
    "saved-inside-batch",
    "several-iterators",
    "stale-workers",
    "stall",
    "state-dict-arguments",
    "state-ignored",
    "stream-replayed",
    "thread-workers",
    "unrestored-generator",
    "unseeded-generator",
    "worker-replaced",
]


class DataWarning(UserWarning):
    r"""A warning that the data may not be what the program intends, or that an option is unused.

    A loader gives each kind of warning once. The message ends with its code in square brackets,
    under which the troubleshooting page of the manual has the cause and the cure.

    Args:
        *args: The message, as for any warning.
        code: The short, stable name of this kind of warning. It is also an attribute.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always")
        ...     batches = list(DataLoader(range(4), cache="1GB"))
        >>> caught[0].message.code
        'cache-unused'

        To silence one code:

        >>> warnings.filterwarnings("ignore", r"(?s).*\[cache-unused\]", DataWarning)
    """

    __module__ = "stoker"

    def __init__(self, *args: object, code: WarningCode | None = None) -> None:
        super().__init__(*args)
        self.code = code


def warn(code: WarningCode, message: str) -> None:
    """Issues a `DataWarning` at the innermost line of the stack that is not Stoker's or torch's."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("stoker.", "torch.")):
        frame = frame.f_back
        level += 1
    warnings.warn(DataWarning(f"{message} [{code}]", code=code), stacklevel=level)


class WarnOnce:
    """Issues the `DataWarning`s of one loader, at most one for each code."""

    def __init__(self) -> None:
        self.issued: set[WarningCode] = set()

    def warn(self, code: WarningCode, message: str) -> None:
        """Issues the warning, unless one with this code has been issued."""
        if code not in self.issued:
            self.issued.add(code)
            warn(code, message)
