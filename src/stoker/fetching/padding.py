"""`PadCollate`, a `collate_fn` for sequences of different lengths."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from stoker._types import Batch, Sample
from stoker.fetching.collation import default_collate
from stoker.fetching.numbers import read_numbers
from stoker.fetching.stacking import is_plain
from stoker.transport.pool import memory_of

Path = tuple[Hashable, ...]

# Beyond this many bytes a sample, copying each is quicker than joining and scattering them.
_LARGE_SAMPLE = 8 << 10


class PadCollate:
    """A `collate_fn` that pads sequences along their first dimension, anywhere in a sample.

    A sequence is a tensor or an array with a dimension, or a list of numbers. Everything else is
    collated as by `default_collate`. A field is named by its key or its position, or by a tuple of
    these from the top of the sample.

    Mappings come back as plain dicts. A list that is empty in every sample of a batch counts as a
    list of numbers. Every batch has the same structure, whether or not its lengths differ.

    Args:
        padding_value: One value, or a dict of them by field; other fields then get 0.
        multiple_of: Round the padded length up to a multiple of this.
        side: Where the padding goes: `"right"` or `"left"`.
        fields: Pad only these. By default, every sequence.
        lengths: Give each padded field as `(padded, lengths)`.
        masks: Give it as `(padded, mask)`, or with `lengths` as `(padded, lengths, mask)`. A mask
            is true where there is data.

    Raises:
        ValueError: If an option is invalid. When it is called: if a named field does not exist,
            or a padding value does not fit its field's dtype.
        RuntimeError: When it is called, if the samples differ in more than their lengths.

    Example:
        >>> PadCollate()([{"tokens": [5, 6, 7]}, {"tokens": [8]}])["tokens"]
        tensor([[5, 6, 7],
                [8, 0, 0]])
    """

    __module__ = "stoker"

    def __init__(
        self,
        padding_value: float | Mapping[Any, float] = 0,
        multiple_of: int = 1,
        side: Literal["right", "left"] = "right",
        *,
        fields: Collection[Hashable] | None = None,
        lengths: bool = False,
        masks: bool = False,
    ) -> None:
        if type(multiple_of) is not int or multiple_of < 1:
            raise ValueError(f"multiple_of should be a positive integer, not {multiple_of!r}")
        if side not in ("right", "left"):
            raise ValueError(f"side should be 'right' or 'left', not {side!r}")
        if isinstance(fields, str):
            raise TypeError(f"fields should be a list of names, such as [{fields!r}]")
        self.padding_value = padding_value
        self.multiple_of = multiple_of
        self.side = side
        self.fields = fields
        self.lengths = lengths
        self.masks = masks

    def __call__(self, batch: Sequence[Sample]) -> Batch:
        """Returns the padded batch of a list of samples."""
        padded: list[Path] = []
        result = self._collate(batch, (), padded)
        values = self.padding_value if isinstance(self.padding_value, Mapping) else ()
        for name in (*values, *(self.fields or ())):
            if not any(_is_called(path, name) for path in padded):
                found = ", ".join(str(list(path)) for path in padded) or "none"
                raise ValueError(f"PadCollate has no field {name!r} to pad. It padded: {found}.")
        return result

    def _collate(self, batch: Sequence[Sample], path: Path, padded: list[Path]) -> Batch:
        first = batch[0]
        if _is_sequence(batch):
            if self.fields is None or any(_is_called(path, name) for name in self.fields):
                padded.append(path)
                return self._pad(batch, path)
        elif isinstance(first, Mapping):
            if any(sample.keys() != first.keys() for sample in batch):
                raise RuntimeError(f"cannot pad field {list(path)}: its samples' keys differ.")
            return {k: self._collate([s[k] for s in batch], (*path, k), padded) for k in first}
        elif isinstance(first, tuple | list) and not _is_words(first):
            if len(set(map(len, batch))) > 1:
                raise RuntimeError(
                    f"cannot pad field {list(path)}: its samples differ in length, and it is not "
                    "a list of numbers. Make it a tensor in the dataset."
                )
            names = getattr(first, "_fields", range(len(first)))
            columns = zip(names, zip(*batch, strict=True), strict=True)
            members = [self._collate(column, (*path, name), padded) for name, column in columns]
            return type(first)(*members) if hasattr(first, "_fields") else members
        elif isinstance(first, list):
            return list(batch)
        return default_collate(batch)

    def _pad(self, batch: Sequence[Sample], path: Path) -> Batch:
        joined, sizes = _join(batch, path)
        width = -(-max(sizes) // self.multiple_of) * self.multiple_of
        lengths = np.array(sizes, np.int64)
        positions = np.arange(width)
        mask = (positions if self.side == "right" else positions[::-1]) < lengths[:, None]
        first = joined[0] if isinstance(joined, list) else joined
        out = first.new_full((len(sizes), width, *first.shape[1:]), self._value(path, first.dtype))
        if isinstance(joined, list):
            for row, sample, size in zip(out, joined, sizes, strict=True):
                row.narrow(0, 0 if self.side == "right" else width - size, size).copy_(sample)
        elif not is_plain(joined):
            out[torch.from_numpy(mask)] = joined
        elif joined.numel():
            step = joined.nbytes // len(joined)
            _items(out, step)[mask.ravel()] = _items(joined.contiguous(), step)
        extras: list[np.typing.NDArray[Any]] = [lengths] if self.lengths else []
        if self.masks:
            extras.append(mask)
        return (out, *map(torch.from_numpy, extras)) if extras else out

    def _value(self, path: Path, dtype: torch.dtype) -> float:
        value = self.padding_value
        if isinstance(value, Mapping):
            value = value.get(path, value.get(path[-1], 0) if path else 0)
        if not _fits(value, dtype):
            raise ValueError(
                f"cannot pad field {list(path)} of {dtype} with {value}. "
                "Give padding_value a value for each field."
            )
        return value


def _fits(value: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(value) < float("inf")
    if dtype is torch.bool:
        return value in (0, 1)
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)


def _is_called(path: Path, name: Hashable) -> bool:
    return name == path or (bool(path) and name == path[-1])


def _is_sequence(batch: Sequence[Sample]) -> bool:
    first = batch[0]
    if isinstance(first, torch.Tensor | np.ndarray):
        return first.ndim > 0
    if not isinstance(first, list):
        return False
    row = next((row for row in batch if len(row)), [0])
    return all(issubclass(kind, int | float | np.number | np.bool_) for kind in set(map(type, row)))


def _is_words(sample: Sample) -> bool:
    return isinstance(sample, list) and all(isinstance(item, str) for item in sample)


def _join(
    batch: Sequence[Sample], path: Path
) -> tuple[torch.Tensor | list[torch.Tensor], list[int]]:
    """Returns the sequences end to end, or apart if they are large; and their lengths."""
    try:
        if isinstance(batch[0], list):
            numbers = read_numbers(batch)
            sizes = list(map(len, batch))
            if numbers is None:
                items = [item for row in batch for item in row]
                return torch.tensor(items, dtype=None if items else torch.int64), sizes
            joined = torch.from_numpy(numbers)
            is_float = joined.is_floating_point()
            return joined.to(torch.get_default_dtype()) if is_float else joined, sizes
        sizes = [sample.shape[0] for sample in batch]
        # An empty sample's dtype is often an accident, as in `torch.tensor([])`.
        filled = [s for s in batch if len(s)] if 0 in sizes and any(sizes) else list(batch)
        if isinstance(batch[0], np.ndarray):
            return torch.from_numpy(np.concatenate(filled)), sizes
        is_large = batch[0].nbytes > _LARGE_SAMPLE and all(map(is_plain, batch))
        if is_large and len({(sample.dtype, sample.shape[1:]) for sample in batch}) == 1:
            return list(batch), sizes
        return torch.cat(filled), sizes
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise RuntimeError(
            f"cannot pad field {list(path)}: {_difference(batch) or error}"
        ) from error


def _difference(batch: Sequence[Sample]) -> str | None:
    forms = [tuple(s.shape) if hasattr(s, "shape") else type(s).__name__ for s in batch]
    for position, form in enumerate(forms):
        if form[1:] != forms[0][1:] or not form:
            return (
                f"sample {position} of the batch is {form}, and the first is {forms[0]}. "
                "Only the first dimension is padded."
            )
    return None


def _items(contiguous: torch.Tensor, step: int) -> np.typing.NDArray[Any]:
    """Returns a tensor's memory, with each step of a sequence as one item."""
    return memory_of(contiguous).view(f"u{step}" if step in (1, 2, 4, 8) else f"V{step}")
