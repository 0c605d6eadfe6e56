"""A tokenizer's `pad`, from the samples' columns straight to tensors."""

import sys
from typing import Any

import numpy as np
import torch

from stoker.planning.programs import calls, conversions, ragged, samples, sequences
from stoker.planning.programs.values import (
    Arrays,
    Objects,
    Ragged,
    Samples,
    Tensors,
    atoms,
    refusal,
)
from stoker.planning.refusals import NoPlan
from stoker.planning.text import libraries

#: Each key of the samples, with their values.
Columns = dict[str, Any]

_METHODS = (
    *("pad", "_pad", "_get_padding_truncation_strategies", "pad_token_type_id"),
    *("__getattr__", "convert_tokens_to_ids"),
)
_BASE = "transformers.tokenization_utils_base"
_ENCODING_METHODS = ("__init__", "convert_to_tensors", "__getitem__", "items", "keys", "values")


def columns_of(batch: Any) -> Columns:
    """Returns the columns of a list of mappings."""
    if type(batch) is not Samples:
        raise refusal(batch)
    value = batch.value
    if type(value) is Objects and sequences.kind_of(value) is encoding_class():
        value = Objects([item.data for item in value.items])
    return dict(calls.new_dict(1, value).members)


def encoding_class() -> Any:
    """Returns `BatchEncoding`. Raises `NoPlan` if it has been changed."""
    kind = sys.modules[_BASE].BatchEncoding
    libraries.check_code(
        tuple((kind, name) for name in _ENCODING_METHODS), (_BASE, "collections.abc")
    )
    return kind


def pad(tokenizer: Any, count: int, batch: Any, /, **options: Any) -> Any:
    """`tokenizer.pad(batch, return_tensors="pt", ...)`."""
    made = padded(tokenizer, columns_of(batch), count, **options)
    advice = "Asking-to-pad-a-fast-tokenizer"
    if type(tokenizer).__name__.endswith("Fast") and not tokenizer.deprecation_warnings.get(advice):
        tokenizer.pad({tokenizer.model_input_names[0]: [[0]]})  # Version 4 logs some, once.
    return made


def padded(tokenizer: Any, columns: Columns, count: int, **options: Any) -> Any:
    """Returns the `BatchEncoding` that `tokenizer.pad` makes of the samples."""
    libraries.check_tokenizer(tokenizer, _METHODS)
    libraries.check_rule(("pad", type(tokenizer)), "tokenizer.pad", lambda: _example(tokenizer))
    return _padded(tokenizer, columns, count, **options)


def _example(tokenizer: Any) -> tuple[Any, Any]:
    names = (tokenizer.model_input_names[0], "token_type_ids", "special_tokens_mask")
    rows = [{"weight": n / 3, **{name: [3] * n for name in names}} for n in (2, 5)]
    options = {"pad_to_multiple_of": 4, "return_tensors": "pt"}
    ours = _padded(tokenizer, columns_of(Samples(Objects(rows))), 2, **options)
    collators = sys.modules.get("transformers.data.data_collator")
    if quietly := getattr(collators, "pad_without_fast_tokenizer_warning", None):
        return ours, quietly(tokenizer, rows, **options)
    return ours, tokenizer.pad(rows, **options)


def _padded(
    tokenizer: Any,
    columns: Columns,
    count: int,
    *,
    padding: Any = True,
    max_length: Any = None,
    pad_to_multiple_of: Any = None,
    return_tensors: Any = None,
) -> Any:
    if atoms(return_tensors, 1) != ["pt"]:
        raise NoPlan('it is compiled for return_tensors="pt"')
    main = tokenizer.model_input_names[0]
    if main not in columns:
        raise NoPlan(f"its samples have no {main}")
    tokens = ragged.as_ragged(columns[main], count)
    if tokens.kind is not list:  # Then every value is made Python's.
        columns = {name: as_python(value, count) for name, value in columns.items()}
        tokens = columns[main]
    if tokens.flat.dtype != np.int64:
        raise NoPlan(f"its {main} are not ints")
    strategy, max_length = strategy_for(tokenizer, padding, max_length)
    fillings = {}
    if strategy != "do_not_pad":
        fillings = {"token_type_ids": tokenizer.pad_token_type_id, "special_tokens_mask": 1}
        fillings[main] = tokenizer.pad_token_id
    if "attention_mask" in tokenizer.model_input_names:
        fillings |= {"attention_mask": 0} if fillings else {}
        if "attention_mask" not in columns:
            ones = Ragged(np.ones(len(tokens.flat), np.int64), tokens.lengths, list)
            columns = columns | {"attention_mask": ones}
    longest = max_length if strategy == "max_length" else int(tokens.lengths.max())
    width = rounded_up(longest, pad_to_multiple_of)
    made = {}
    for name, value in columns.items():
        if name not in fillings:
            made[name] = python_tensor(value, count)
            continue
        whole = tokens if name == main else ragged.as_ragged(value, count)
        if not (whole.lengths == tokens.lengths).all():
            raise NoPlan(f"its {name} are not as long as its {main}")
        made[name] = padded_ints(tokenizer, whole, width, fillings[name])
    return encoding_class()(made)


def strategy_for(tokenizer: Any, padding: Any, max_length: Any) -> tuple[str, Any]:
    """Returns the name of the padding strategy that these options mean, and its length."""
    is_known = type(padding) in (bool, str, sys.modules[_BASE].PaddingStrategy)
    if not is_known or not (max_length is None or type(max_length) is int):
        raise refusal(padding, max_length)
    found = tokenizer._get_padding_truncation_strategies(padding=padding, max_length=max_length)
    return found[0].value, found[2]


def rounded_up(length: int, multiple: Any) -> int:
    """Returns the next multiple, or the length itself if `multiple` is None."""
    if multiple is not None and (type(multiple) is not int or multiple < 1):
        raise refusal(multiple)
    return length if multiple is None else -(-length // multiple) * multiple


def padded_ints(tokenizer: Any, whole: Ragged, width: int, value: Any) -> torch.Tensor:
    """Returns lists of ints as a tensor, padded on the tokenizer's side."""
    side = tokenizer.padding_side
    is_ints = whole.kind is list and whole.flat.dtype == np.int64 and whole.flat.ndim == 1
    if not (is_ints and len(whole.flat) and type(value) is int and side in ("left", "right")):
        raise NoPlan("it is compiled for sequences of ints that are not all empty")
    return conversions.to_torch(ragged.padded(whole, width, value, left=side == "left"))


def as_python(value: Any, count: int) -> Any:
    """Returns each sample's `value.tolist()`, or its value if that is Python's already."""
    value = (
        value
        if sequences.is_sequence(value) and ragged.is_uneven(value)
        else conversions.stacked(value)
    )
    if type(value) in (Tensors, Arrays) and value.stack.ndim == 1:
        # Some releases leave NumPy's scalars as they are, which shows in a dtype.
        if type(value) is Arrays and value.stack.dtype != np.int64:
            raise refusal(value)
        return Objects(value.stack.tolist())
    return sequences.to_list(count, value) if sequences.has_shape(value) else value


def python_tensor(value: Any, count: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns `torch.tensor` of the samples' numbers or lists of numbers, which are Python's."""
    kind = sequences.kind_of(value)
    if kind is not list and not {int, float, bool}.issuperset(map(type, atoms(value, count))):
        raise NoPlan("a field is not a number, or a sequence of numbers")
    return samples.new_tensor(count, Samples(value), dtype=dtype)
