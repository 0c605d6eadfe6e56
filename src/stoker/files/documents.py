"""`Documents`, a run of tokenised documents in flat arrays, and making one from users' data."""

import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker._types import Sample
from stoker.files.columnar import as_array, is_list
from stoker.files.formats import NotTokenisedError, missing_column
from stoker.files.storage import ReadError
from stoker.sampling.blocks import Numbers

Tokens = NDArray[np.integer[Any]]

_NO_TOKENS: Tokens = np.empty(0, np.int64)
# A document that cannot be read takes up one token, so that some packed row reports it.
_PLACEHOLDER: Tokens = np.zeros(1, np.int64)


class Span(NamedTuple):
    """Some tokens, and the positions among them at which a document begins."""

    tokens: Tokens
    starts: list[int]


class Documents(NamedTuple):
    """Documents' tokens, one after another."""

    tokens: Tokens
    #: Where each document begins, and where the last ends.
    edges: Numbers
    #: The message for each document that cannot be read, by its number.
    errors: dict[int, str]

    def span(self, start: int, stop: int) -> Span:
        """Returns a range of the tokens. Raises `ValueError` if it has a damaged document."""
        for number, message in self.errors.items():
            if self.edges[number] < stop and start < self.edges[number + 1]:
                raise ValueError(message)
        edges = self.edges.data  # Searching this takes a fifth of the time that NumPy does.
        inside = edges[bisect_left(edges, start) : bisect_left(edges, stop)]
        return Span(self.tokens[start:stop], [edge - start for edge in inside])

    def head(self, count: int) -> "Documents":
        """Returns the first `count` tokens, with the documents that begin among them."""
        kept = min(int(self.edges.searchsorted(count)), len(self.edges) - 1)
        edges = self.edges[: kept + 1].clip(max=count)
        errors = {number: text for number, text in self.errors.items() if number < kept}
        return Documents(self.tokens[: edges[-1]], edges, errors)

    def separated(self, separator: int | None) -> "Documents":
        """Returns the documents with a separator, if there is one, at the end of each."""
        if separator is None:
            return self
        limits = np.iinfo(self.tokens.dtype)
        tokens = self.tokens if limits.min <= separator <= limits.max else self.tokens.astype(int)
        tokens = np.insert(tokens, self.edges[1:], separator)
        return Documents(tokens, self.edges + np.arange(len(self.edges)), self.errors)

    def to_table(self) -> pa.Table:
        """Returns the documents in the form in which they are stored."""
        errors = {
            str(number): text.encode(errors="replace") for number, text in self.errors.items()
        }
        tokens = pa.LargeListArray.from_arrays(self.edges, _narrowed(self.tokens))
        return pa.table({"tokens": tokens}, metadata=errors)


def _narrowed(tokens: Tokens) -> Tokens:
    """Returns tokens in the smallest unsigned type that holds them, unless one is negative."""
    if not len(tokens) or tokens.min() < 0:
        return tokens
    return tokens.astype(np.min_scalar_type(tokens.max()), copy=False)


def from_table(table: pa.Table) -> Documents:
    """Returns the documents that `Documents.to_table` was called on."""
    errors = {int(number): text.decode() for number, text in (table.schema.metadata or {}).items()}
    if not table.num_rows:
        return Documents(_NO_TOKENS, np.zeros(1, np.int64), errors)
    lists = as_array(table["tokens"])
    return Documents(lists.values.to_numpy(), lists.offsets.to_numpy(), errors)


def from_column(column: pa.ChunkedArray) -> Documents | None:
    """Returns the documents in an Arrow column, or None unless it has lists of integers."""
    if not (is_list(column.type) and pa.types.is_integer(column.type.value_type)):
        return None
    lists = as_array(column)
    if (tokens := lists.flatten()).null_count:
        return None
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return Documents(tokens.to_numpy(), edges_of(lengths), {})


def from_samples(
    read: Callable[[int], Sample],
    numbers: Iterable[int],
    column: str,
    describe: Callable[[Exception, int], str],
) -> Documents:
    """Returns the documents `read(number)`. `describe` gives the message for one that fails."""
    parts: list[Tokens] = []
    errors = {}
    for number in numbers:
        try:
            parts.append(tokens_of(read(number), column))
        except Exception as error:
            if isinstance(error, MemoryError | ReadError) or isinstance(error.__cause__, ReadError):
                raise
            errors[len(parts)] = describe(error, number)
            parts.append(_PLACEHOLDER)
    return Documents(np.concatenate([_NO_TOKENS, *parts]), edges_of([*map(len, parts)]), errors)


def tokens_of(sample: Sample, column: str) -> Tokens:
    """Returns the tokens of a row, or of a document that is given without one."""
    if isinstance(sample, Mapping):
        if column not in sample:
            raise ValueError(f"it {missing_column(column, list(sample))}")
        sample = sample[column]
    if sample is None:
        return _NO_TOKENS
    if isinstance(sample, str | bytes):
        raise NotTokenisedError(f"{column!r} holds text, and not token ids. Tokenise it first")
    try:
        values = sample.tolist() if hasattr(sample, "tolist") else sample
        return np.frombuffer(array.array("q", values), np.int64)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{column!r} is not a list of token ids ({error})") from None


def edges_of(lengths: Any) -> Numbers:
    """Returns the running totals of some lengths, after a 0."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    edges[1:] = lengths
    return edges.cumsum()
