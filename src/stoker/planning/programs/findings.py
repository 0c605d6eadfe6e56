"""`Findings`: what one evaluation has met, from which a plan decides where and whether to run."""

from dataclasses import dataclass, field

from stoker.planning.patches import LibraryCode
from stoker.planning.programs.pictures import Pictures
from stoker.planning.programs.reads import Read


@dataclass(slots=True)
class Findings:
    """What an evaluation read and stood in for."""

    reads: list[Read]
    #: The library code that it bypassed.
    codes: dict[LibraryCode, None] = field(default_factory=dict)
    #: A transformed image from each place that a sample's image can come from.
    transformed: list[Pictures] = field(default_factory=list)
    #: Whether it has seen all the code that any sample could run, and a snapshot can hold all that
    #: this reads. A batch that falls back is then safe to make in the main process.
    is_complete: bool = True
    #: Whether it has stepped into a function of the user's.
    has_users_code: bool = False
    #: Whether it has worked on `Ragged` values, and whether a rule for Hugging Face has run.
    uses_sequences: bool = False
    uses_extensions: bool = False

    def add(self, other: "Findings") -> None:
        """Adds the findings for a part of the dataset."""
        self.reads += other.reads
        self.codes |= other.codes
        self.transformed += other.transformed
        self.is_complete &= other.is_complete
        self.has_users_code |= other.has_users_code
        self.uses_sequences |= other.uses_sequences
        self.uses_extensions |= other.uses_extensions
