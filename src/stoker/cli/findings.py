"""What `stoker doctor` finds. The fields of these classes are the keys of `--json`."""

from dataclasses import dataclass, field
from typing import TypedDict

#: A smaller ratio of two speeds is within the noise of a short timing.
MIN_SPEEDUP = 1.15


class StepTime(TypedDict):
    """The time that one step takes for each sample."""

    step: str
    microseconds: float


class Speed(TypedDict):
    """The samples a second with one number of workers. torch's is None if its loader fails."""

    workers: int
    torch: float | None
    stoker: float


class Change(TypedDict):
    """Another value for one argument, and its speed over Stoker's with the loader's own."""

    option: str
    value: int | str
    speedup: float
    note: str


@dataclass
class DoctorReport:
    """What the doctor has found about one loader."""

    plan: str = ""
    level: str = ""
    breakdown: list[StepTime] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)
    #: With the loader's own arguments.
    current: Speed | None = None
    #: Stoker's speed over torch's, with those arguments. None if torch's loader fails.
    gain: float | None = None
    #: The changes that gain something, the best first.
    changes: list[Change] = field(default_factory=list)
    #: None if it cannot be told. The notes say more.
    identical: bool | None = None
    identical_note: str = ""
    resume_exact: bool | None = None
    resume_note: str = ""
    #: The text of each `DataWarning` that the runs gave.
    traps: list[str] = field(default_factory=list)
    best_workers: int = 0
    line: str = ""
    #: The versions, the start method and the transport.
    environment: dict[str, str] = field(default_factory=dict)
    #: For a script: the `FILE:LINE` that built the loader, and why it could not be examined.
    location: str = ""
    error: str = ""


@dataclass
class ScriptReport:
    """What the doctor has found about a script."""

    #: Where the script ended or was stopped, as a sentence.
    ending: str = ""
    has_failed: bool = False
    loaders: list[DoctorReport] = field(default_factory=list)
    #: The `FILE:LINE` of each `DataLoader(...)` in the script that had not run by then.
    not_reached: list[str] = field(default_factory=list)
    #: How many loaders were left out, because their line had built several already.
    not_examined: int = 0
    #: The files that the script was kept from writing or removing.
    protected_files: list[str] = field(default_factory=list)
