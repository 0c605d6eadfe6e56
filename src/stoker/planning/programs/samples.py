"""The operations of a `collate_fn` on `Samples`, the lists that have an item for each sample."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils import rnn
from torch.utils import data

from stoker.fetching import collation
from stoker.fetching.padding import PadCollate, Path
from stoker.fetching.stacking import copy_to_tensor
from stoker.planning.patches import Attribute
from stoker.planning.programs import conversions, ragged, sequences
from stoker.planning.programs.assembly import Assembly
from stoker.planning.programs.values import (
    DEFAULT_DTYPE,
    Arrays,
    Ints,
    Lengths,
    Local,
    Objects,
    Operation,
    Ragged,
    Samples,
    Tensors,
    Varying,
    atoms,
    each,
    refusal,
)
from stoker.planning.refusals import NoPlan

_PADS_ON_EITHER_SIDE = "padding_side" in inspect.signature(rnn.pad_sequence).parameters


def taken(value: Any, order: Lengths) -> Any:
    """Returns a value for the samples at these positions."""
    kind = type(value)
    if kind is Objects:
        return Objects(list(map(value.items.__getitem__, order.tolist())))
    if kind is Ints:
        return Ints(value.array[order], value.bound, value.kind)
    if kind in (Tensors, Arrays):
        return kind(value.stack[order if kind is Arrays else torch.from_numpy(order)], value.dense)
    if kind is Ragged:
        lengths = value.lengths[order]
        flat = ragged.gathered(value.flat, value.starts[order], lengths)
        return Ragged(flat, lengths, value.kind, value.is_row)
    if kind is Local and value.first is None:
        if type(value.members) is dict:
            return Local({key: taken(member, order) for key, member in value.members.items()})
        return Local(type(value.members)(taken(member, order) for member in value.members))
    if isinstance(value, Varying):
        raise refusal(value)
    return value


def copies(value: Any, count: int) -> list[Any]:
    """Returns an equal of every sample's value. Tensors and arrays are in new memory."""
    kind = type(value)
    if kind is Local and value.first is None:
        if type(value.members) is dict:
            columns = [copies(member, count) for member in value.members.values()]
            return [
                dict(zip(value.members, row, strict=True)) for row in zip(*columns, strict=True)
            ]
        columns = [copies(member, count) for member in value.members]
        return [type(value.members)(column[n] for column in columns) for n in range(count)]
    if kind in (Tensors, Arrays):
        return list(value.stack.clone() if kind is Tensors else value.stack.copy())
    if kind is Ragged and value.kind is not list:
        make: Any = np.copy if value.kind is np.ndarray else conversions.to_torch
        return [make(row[None] if value.is_row else row) for row in value.rows()]
    return each(value, count)


def are_copies_exact(rows: Local) -> bool:
    """Returns whether `copies` gives just what a table would. Its arrays may be read-only."""
    return not any(
        type(f) is Arrays or sequences.kind_of(f) is np.ndarray for f in rows.members.values()
    )


def new_tensor(count: int, samples: Samples, /, *, dtype: Any = None) -> torch.Tensor:
    """`torch.tensor` and `torch.as_tensor`."""
    value = samples.value
    if dtype is not None and type(dtype) is not torch.dtype:
        raise refusal(dtype)
    if sequences.kind_of(value) is list:
        rows = rectangle(ragged.as_ragged(value, count))
        inferred = DEFAULT_DTYPE.get() if rows.dtype.kind == "f" else None
        if (dtype := inferred if dtype is None else dtype) is not None:
            rows = ragged.numbers_as(rows, ragged.NUMPY_DTYPES[dtype])
        return conversions.to_torch(rows)
    if type(value) is Objects and sequences.kind_of(value) is torch.Tensor:
        value = conversions.stacked(value)
    if type(value) is Tensors and value.stack.ndim == 1:  # torch reads each with `item()`.
        dtype = value.stack.dtype if dtype is None else dtype
        if value.stack.is_floating_point() and not dtype.is_floating_point:
            raise refusal(value, dtype)
        return torch.tensor(value.stack.tolist(), dtype=dtype)
    if dtype in (None, torch.int64) and (type(value) is Ints or sequences.kind_of(value) is int):
        numbers = value.array if type(value) is Ints else np.array(each(value, count), np.int64)
        return copy_to_tensor(numbers, torch.int64)
    return torch.tensor(atoms(value, count), dtype=dtype)


def rectangle(whole: Ragged) -> np.typing.NDArray[Any]:
    """Returns a new array with a row for each sequence, if they all have one length."""
    if not whole.lengths[0] or not ragged.is_even(whole.lengths):
        raise NoPlan("its rows differ in length, or are empty")
    return whole.flat.reshape(len(whole.lengths), -1, *whole.flat.shape[1:]).copy()


def _typed_tensor(name: str) -> Operation:
    def make(count: int, samples: Samples, /) -> Any:
        if sequences.kind_of(samples.value) is not list:
            return getattr(torch, name)(samples.kind(atoms(samples.value, count)))
        dtype = conversions.TYPED_TENSORS[name] or DEFAULT_DTYPE.get()
        return new_tensor(count, samples, dtype=dtype)

    return make


def stack(count: int, samples: Samples, /, dim: Any = 0) -> torch.Tensor:
    """`torch.stack`."""
    value = samples.value
    if type(dim) is not int:
        raise refusal(dim)
    if type(value) is Objects and sequences.kind_of(value) is torch.Tensor:
        return torch.stack(value.items, dim)
    if type(value := conversions.stacked(value)) is not Tensors or value.stack.ndim > 4:
        raise refusal(value)
    if dim and not value.dense and value.stack.ndim > 3:
        raise NoPlan("torch may keep the memory format of the result")
    moved: torch.Tensor = value.stack.movedim(0, dim) if dim else value.stack
    return moved.clone(memory_format=torch.contiguous_format)


def _cat(count: int, samples: Samples, /, dim: Any = 0) -> torch.Tensor:
    value = samples.value
    if (type(dim), dim) != (int, 0):
        raise refusal(dim)
    if type(value) is Ragged and value.is_row:
        return stack(count, samples)[:, 0].clone()
    whole = ragged.as_ragged(value, count)
    if whole.kind is not torch.Tensor or whole.flat.ndim > 3:
        raise refusal(value)
    return conversions.to_torch(whole.flat.copy())


def new_array(count: int, samples: Samples, /, dtype: Any = None) -> Any:
    """`np.array` and `np.asarray`."""
    value = samples.value
    dtype = None if dtype is None else conversions.numpy_dtype(dtype)
    if sequences.kind_of(value) is list:
        rows = rectangle(ragged.as_ragged(value, count))
        return ragged.numbers_as(
            rows, np.array(rows[0, 0].item()).dtype if dtype is None else dtype
        )
    if type(value := conversions.stacked(value)) is not Arrays or value.stack.ndim == 1:
        return np.array(atoms(value, count), dtype)
    return (value if dtype is None else conversions.astype(count, value, dtype)).stack.copy("C")


def stack_arrays(count: int, samples: Samples, /) -> Any:
    """`np.stack`."""
    value = conversions.stacked(samples.value)
    if type(value) is not Arrays or not (value.dense or value.stack.ndim < 3):
        raise refusal(value)
    return value.stack.copy("C")


def _pad_sequence(
    count: int,
    samples: Samples,
    /,
    batch_first: Any = False,
    padding_value: Any = 0.0,
    **others: Any,
) -> torch.Tensor:
    side = others.pop("padding_side", "right") if _PADS_ON_EITHER_SIDE else "right"
    if others or type(batch_first) is not bool or atoms(side, 1)[0] not in ("left", "right"):
        raise NoPlan("its options are not compiled")
    whole = ragged.as_ragged(samples.value, count)
    if whole.kind is not torch.Tensor or type(padding_value) not in (int, float):
        raise refusal(samples.value, padding_value)
    longest = int(whole.lengths[whole.lengths.argmax()])
    rows = ragged.padded(whole, longest, float(padding_value), left=side == "left")
    return conversions.to_torch(rows if batch_first else rows.swapaxes(0, 1).copy("C"))


def default_collate(count: int, samples: Samples, /) -> Any:
    """`default_collate`."""
    if collation.has_additions() or samples.kind is not list:
        raise NoPlan("default_collate_fn_map takes the samples one by one")
    assembly = Assembly(taken(samples.value, np.arange(count)), count, collation.default_collate)
    return assembly.batch


def pad_collate(collate: PadCollate, count: int, samples: Samples, /) -> Any:
    """A `PadCollate`."""
    padded: list[Path] = []

    def field(value: Any, path: Path, holder: type) -> Any:
        if type(value) is Local and type(value.members) is dict:
            return {key: field(each, (*path, key), list) for key, each in value.members.items()}
        if type(value) is Local and type(value.members) is tuple:
            return [field(each, (*path, n), tuple) for n, each in enumerate(value.members)]
        first = copies(taken(value, np.zeros(1, np.int64)), 1)[0]
        if type(first) in (dict, tuple):
            raise NoPlan("PadCollate is as quick for containers that the dataset holds")
        is_sequence = type(first) is list or (type(first) in _ARRAYS and first.ndim > 0)
        if not (is_sequence and collate._is_padded(path)):
            made = default_collate(count, Samples(value, list))
            return holder(made) if type(first) in (str, bytes) else made
        whole = ragged.as_ragged(value, count)
        joined = torch.from_numpy(whole.flat)
        if whole.kind is list and joined.is_floating_point():
            joined = joined.to(DEFAULT_DTYPE.get())
        if not len(joined):
            raise NoPlan("its sequences are all empty")
        padded.append(path)
        return collate._pad(joined, whole.lengths.tolist(), path)

    batch = field(samples.value, (), samples.kind)
    collate._check_names(padded)
    return batch


def _reduction(function: Callable[[Any], Any]) -> Operation:
    return lambda count, samples, /: function(atoms(samples.value, count))


_ARRAYS = (torch.Tensor, np.ndarray, np.memmap)
#: By where each function is defined. Each takes `Samples`, and gives a new value for the batch.
FUNCTIONS_AT: dict[Attribute, Operation] = {
    (torch, "tensor"): new_tensor,
    (torch, "as_tensor"): new_tensor,
    **{(torch, name): _typed_tensor(name) for name in conversions.TYPED_TENSORS},
    (torch, "stack"): stack,
    (torch, "cat"): _cat,
    (np, "array"): new_array,
    (np, "asarray"): new_array,
    (np, "stack"): stack_arrays,
    (rnn, "pad_sequence"): _pad_sequence,
    (data, "default_collate"): default_collate,
}
OTHER_FUNCTIONS: list[tuple[Any, Operation]] = [
    *((function, _reduction(function)) for function in (max, min, sum, any, all)),
    (len, lambda count, samples, /: count),
    (collation.default_collate, default_collate),
]
