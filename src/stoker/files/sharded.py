"""`ShardedDataset`, a map-style dataset over Parquet, JSON Lines, Arrow or tar files."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from stoker._types import Index, Sample
from stoker.files.requirements import require_files
from stoker.sampling.blocks import BlockDataset


class ShardedDataset(BlockDataset):
    """The rows of Parquet, JSON Lines, Arrow or WebDataset tar files, read where they are.

    `dataset[i]` is row `i` in file order, as a dict. A tar row maps each extension to its bytes.
    Shuffle it with a `ShardSampler`, which reads each block of rows once. Each file is indexed
    once, into `$XDG_CACHE_HOME/stoker` or `~/.cache/stoker`. Nothing is written beside the data.

    A damaged row raises a `ValueError` that names the file and the row when it is read, so the
    loader's `skip_errors` can leave it out. A file whose rows cannot be counted is one such row.

    Args:
        files: A path or an fsspec URL, which may be a glob or have a brace range such as
            `{000..127}`, or a list of those. A file's extension says its format.
        columns: The keys that a row has, in this order. Defaults to all. A tar row's name is the
            column `"__key__"`, which has to be asked for.
        transform: A function from a row to a sample.
        storage_options: Arguments for fsspec's file system, such as credentials.

    Raises:
        FileNotFoundError: If a pattern matches nothing.
        ValueError: If a column is missing, or a file is compressed or of an unknown format.
        OSError: If a file cannot be read, after some retries, or its index cannot be written.
        ImportError: If `stoker[files]` is not installed.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "0.jsonl").write_text('{"text": "a"}\\n{"text": "b"}')
        ...     ShardedDataset(f"{folder}/*.jsonl")[1]
        {'text': 'b'}
    """

    __module__ = "stoker"

    def __init__(
        self,
        files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        columns: Sequence[str] | None = None,
        transform: Callable[[dict[str, Any]], Sample] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        require_files("ShardedDataset")
        from stoker.files.shards import ShardRows

        if isinstance(columns, str) or (columns is not None and not len(columns)):
            raise ValueError(f"columns should be a list of names or None, but got {columns!r}")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform should be a function of a row, but got {transform!r}")
        names = None if columns is None else list(dict.fromkeys(columns))
        self.transform = transform
        self._rows = ShardRows(files, names, dict(storage_options or {}))
        self._layout = self._rows
        self._contents = self._rows.describe()

    def __len__(self) -> int:
        return self._rows.length

    def __getitem__(self, index: Index) -> Sample:
        row = self._rows.read(in_range(index, self._rows.length))
        return row if self.transform is None else self.transform(row)


def in_range(index: Index, length: int) -> int:
    """Returns an index as a number from 0, as a list takes it. Raises `IndexError`."""
    number = operator.index(index)
    if not -length <= number < length:
        raise IndexError(f"index {number} is out of range for a dataset of {length} rows")
    return number + length if number < 0 else number
