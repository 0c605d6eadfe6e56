"""`PackedDataset`, which cuts concatenated documents into rows of one length."""

import itertools
import operator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset

from stoker._types import Index, UserDataset
from stoker.files.requirements import require_files
from stoker.files.sharded import ShardedDataset, in_range
from stoker.sampling.blocks import BlockDataset

if TYPE_CHECKING:
    from stoker.files.token_sources import TokenSource

#: The label that torch's and transformers' losses leave out.
_IGNORED = -100


class PackedDataset(BlockDataset):
    """Concatenates tokenised documents, and cuts them into rows of `length` tokens.

    Only the last remainder is dropped. A row is a dict of three `int64` tensors, as transformers'
    padding-free attention expects them. `position_ids` restart at 0 with each document, and with
    each row. `labels` are the `input_ids` with -100 at those places, so that no token is predicted
    from another document.

    Every document is read once to count its tokens. For a `ShardedDataset` with no `transform`, the
    counts are kept with its index. A damaged document is an error in the row that it falls in.

    Args:
        dataset: A `ShardedDataset`, a Hugging Face dataset, a list or another map-style dataset. A
            sample is a dict with `column`, or the token ids themselves. None is an empty document.
        length: The number of tokens in a row.
        column: The key of a sample's token ids.
        separator: A token id to put at the end of every document, also of an empty one.

    Raises:
        ValueError: If `length` is not positive, or `column` is missing or holds no token ids.
        TypeError: If `dataset` is a stream, or `separator` is not an integer.
        ImportError: If `stoker[files]` is not installed.

    Example:
        >>> row = PackedDataset([[5, 6], [7, 8, 9]], 5, separator=1)[0]
        >>> for name, values in row.items():
        ...     print(name, values.tolist())
        input_ids [5, 6, 1, 7, 8]
        position_ids [0, 1, 2, 0, 1]
        labels [-100, 6, 1, -100, 8]
    """

    __module__ = "stoker"

    def __init__(
        self,
        dataset: UserDataset,
        length: int,
        *,
        column: str = "input_ids",
        separator: int | None = None,
    ) -> None:
        require_files("PackedDataset")
        if isinstance(length, bool) or not hasattr(length, "__index__") or length < 1:
            raise ValueError(f"length should be a positive integer, but got length={length!r}")
        if separator is not None and not hasattr(separator, "__index__"):
            raise TypeError(f"separator should be one token's id, but got {separator!r}")
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"PackedDataset needs a map-style dataset, but got a {type(dataset).__name__}. "
                "Read a stream's files with ShardedDataset."
            )
        self.dataset = dataset
        self.length = operator.index(length)
        separator = None if separator is None else operator.index(separator)
        self._tokens = _token_source(dataset, column, self.length, separator)
        self._count = self._count_rows()
        self._tokens.ends.clip(max=self._count, out=self._tokens.ends)
        self._positions = np.arange(self.length if self._count else 0, dtype=np.int64)
        self._layout = self._tokens
        self._contents = self._tokens.contents

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Index) -> dict[str, torch.Tensor]:
        length = self.length
        start = in_range(index, self._count) * length
        input_ids = np.empty(length, np.int64)
        starts = [0]
        filled = 0
        for tokens, inside in self._tokens.spans(start, min(start + length, self._tokens.total)):
            input_ids[filled : filled + len(tokens)] = tokens
            starts += [filled + position for position in inside]
            filled += len(tokens)
        if filled < length:
            raise ValueError("the documents have changed since the PackedDataset was made")
        position_ids = np.empty(length, np.int64)
        labels = input_ids.copy()
        for first, stop in itertools.pairwise([*starts, length]):
            position_ids[first:stop] = self._positions[: stop - first]
            labels[first] = _IGNORED
        return {
            "input_ids": torch.from_numpy(input_ids),
            "position_ids": torch.from_numpy(position_ids),
            "labels": torch.from_numpy(labels),
        }

    def _count_rows(self) -> int:
        """Returns the number of rows. A remainder with a damaged document is one, which raises."""
        tokens = self._tokens
        count, rest = divmod(tokens.total, self.length)
        if tokens.damaged and tokens.damaged == tokens.count:
            from stoker.files.formats import unskippable

            try:
                list(tokens.spans(0, 1))
            except ValueError as error:
                raise unskippable(str(error)) from None
        if tokens.damaged and rest:
            try:
                list(tokens.spans(tokens.total - rest, tokens.total))
            except ValueError:
                return count + 1
        return count


def _token_source(
    dataset: UserDataset, column: str, length: int, separator: int | None
) -> "TokenSource":
    from stoker.files.token_sources import DatasetTokens, FileTokens

    parts: list[UserDataset] = dataset.datasets if type(dataset) is ConcatDataset else [dataset]
    if not all(type(part) is ShardedDataset and part.transform is None for part in parts):
        return DatasetTokens(dataset, column, length, separator)
    shards = []
    for part in parts:
        if (columns := part._rows.shards.columns) is not None and column not in columns:
            raise ValueError(
                f"the dataset has no column {column!r}, as it was made with columns={columns}. Add "
                "it there, or pass column=."
            )
        shards += part._rows.shards.shards
    return FileTokens(shards, column, length, separator)
