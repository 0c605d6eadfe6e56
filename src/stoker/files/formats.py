"""`Format`, what reads one kind of file, and `Shard`, a file with its format and its index."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from stoker.files.index import Index, IndexWriter
from stoker.files.storage import File

Row = dict[str, Any]
#: Gives a row of one block, by its number there.
Rows = Callable[[int], Row]
#: The names of the columns to read, or None for all.
Columns = list[str] | None

#: How the message for a damaged row ends.
REPAIR_OR_SKIP = "Repair or replace the file, or pass skip_errors= to stoker.DataLoader."


class Format(Protocol):
    """Reads one kind of file. Any error but a `ReadError` means that the file is damaged."""

    #: Whether a row's bytes can be read without the rest of its block. Each row then has columns
    #: of its own. Otherwise all have the file's.
    has_row_offsets: bool

    def scan(self, file: File, writer: IndexWriter) -> None:
        """Records the file's blocks, columns and checksum."""

    def read_block(self, shard: "Shard", block: int, columns: Columns) -> pa.Table:
        """Reads a block from the file, in the form in which workers share it."""

    def rows(self, shard: "Shard", block: int, columns: Columns, table: pa.Table | None) -> Rows:
        """Opens what `read_block` gave. Without that, each row is read from the file."""


class Shard(NamedTuple):
    """One file of a dataset."""

    file: File
    format: Format
    contents: Index


class NotTokenisedError(ValueError):
    """A document that is to be packed is text. Its file is sound."""


def unskippable(message: str) -> ValueError:
    """Returns a document's error for when it stops a `PackedDataset` from being made."""
    cure = "Pass the column of token ids as column=, or repair the file or leave it out."
    return ValueError(message.replace(REPAIR_OR_SKIP, cure))


def missing_column(name: str, present: list[str]) -> str:
    """Returns the words for a column that is not among those `present`."""
    return f"has no column {name!r}. It has {', '.join(map(repr, present)) or 'none'}"
