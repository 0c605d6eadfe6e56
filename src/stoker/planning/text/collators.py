"""The rules for transformers' data collators."""

import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.planning.programs import ragged, samples, sequences
from stoker.planning.programs.extensions import Unfinished
from stoker.planning.programs.values import (
    Arrays,
    Objects,
    Operation,
    Samples,
    Tensors,
    atoms,
    each,
)
from stoker.planning.refusals import NoPlan
from stoker.planning.text import libraries, padding
from stoker.planning.text.padding import Columns

MODULE = "transformers.data.data_collator"

_PAD = "pad_without_fast_tokenizer_warning"
_FUNCTIONS = (_PAD, "default_data_collator", "torch_default_data_collator")
_METHODS = ("__call__", "torch_call", "torch_mask_tokens")
# A collator with any other attribute is of a release that the rules do not know, or is patched.
_OPTIONS = {
    *("tokenizer", "padding", "max_length", "pad_to_multiple_of", "return_tensors", "model"),
    *("label_pad_token_id", "mlm", "mlm_probability", "whole_word_mask", "seed", "generator"),
    *("mask_replace_prob", "random_replace_prob", "tf_experimental_compile", "_generator_pid"),
}

Rule = Callable[[Any, Columns, int], Any]


def rule_for(collator: Any) -> Operation | None:
    """Returns the operation for one of the collators or `default_data_collator`, if it has one."""
    module = sys.modules.get(MODULE)
    if module is not None and collator is module.default_data_collator:
        return lambda count, batch, /, **options: _call(
            module.DefaultDataCollator(**options), count, batch
        )
    is_known = type(collator).__module__ == MODULE and type(collator).__name__ in _RULES
    return functools.partial(_call, collator) if is_known else None


def _call(collator: Any, count: int, batch: Any, /) -> Any:
    kind: Any = type(collator)
    libraries.check_code(_bypassed(kind), (MODULE,))
    if others := vars(collator).keys() - _OPTIONS:
        raise NoPlan(f"its attribute {others.pop()} is not known")
    if atoms(collator.return_tensors, 1) != ["pt"]:
        raise NoPlan('it is compiled for return_tensors="pt"')
    rule = _RULES[kind.__name__]
    result = rule(collator, padding.columns_of(batch), count)
    libraries.check_rule(kind, kind.__name__, lambda: _example(collator, rule))
    return result


@functools.cache
def _bypassed(kind: type) -> tuple[Any, ...]:
    return *((sys.modules[MODULE], name) for name in _FUNCTIONS), *(
        (kind, name) for name in _METHODS
    )


def _example(collator: Any, rule: Rule) -> tuple[Any, Any]:
    """The rule's batch and the collator's, with the options that draw or call a model left out."""
    twin = copy.copy(collator)
    plain = {"model": None, "mlm": False, "seed": None, "padding": True, "max_length": None}
    vars(twin).update({name: value for name, value in plain.items() if name in vars(twin)})
    main = twin.tokenizer.model_input_names[0] if "tokenizer" in vars(twin) else "input_ids"
    lengths = (4, 4) if rule is _default else (2, 5)
    has_sequences = rule in (_sequence_to_sequence, _token_classification)
    rows = [{main: [3] * n, "label": [n] * n if has_sequences else n} for n in lengths]
    return rule(twin, padding.columns_of(Samples(Objects(rows))), 2), twin(rows)


def _default(collator: Any, columns: Columns, count: int) -> dict[str, Any]:
    batch = {}
    if "label_ids" in columns:
        raise NoPlan("label_ids are not compiled")
    if "label" in columns:
        label = columns.pop("label")
        if sequences.has_shape(label) and (type(label) is Arrays or sequences.is_sequence(label)):
            raise NoPlan("its labels are compiled if they are Python's, or tensors of one number")
        labels = padding.as_python(label, count)
        is_whole = sequences.kind_of(labels) is not list and isinstance(each(labels, count)[0], int)
        batch["labels"] = padding.python_tensor(
            labels, count, torch.long if is_whole else torch.float
        )
    for name, value in columns.items():
        kind = sequences.kind_of(value)
        if kind in (Tensors, torch.Tensor):
            batch[name] = samples.stack(count, Samples(value))
        elif sequences.is_sequence(value) and kind is not list:
            batch[name] = torch.from_numpy(samples.stack_arrays(count, Samples(value)))
        elif kind is Arrays:
            batch[name] = torch.tensor(each(value, count))
        elif kind is list or type(each(value, count)[0]) not in (str, types.NoneType):
            batch[name] = padding.python_tensor(value, count)
    return batch


def _pad(collator: Any, columns: Columns, count: int) -> Any:
    names = ("padding", "max_length", "pad_to_multiple_of")
    options = {name: getattr(collator, name) for name in names if name in vars(collator)}
    return padding.padded(collator.tokenizer, columns, count, return_tensors="pt", **options)


def _with_padding(collator: Any, columns: Columns, count: int) -> Any:
    batch = _pad(collator, columns, count)
    for name in ("label", "label_ids"):
        if name in batch:
            batch["labels"] = batch.pop(name)
    return batch


def _padded_labels(collator: Any, labels: Any, count: int, width: int | None) -> torch.Tensor:
    """Pads labels to `width`, or else as the collator's options say."""
    whole = ragged.as_ragged(labels, count)
    if whole.flat.dtype.kind != "i":
        raise NoPlan("its labels are not sequences of ints")
    if width is None:
        is_fixed = collator.padding == "max_length" and collator.max_length is not None
        longest = collator.max_length if is_fixed else int(whole.lengths.max())
        width = padding.rounded_up(longest, collator.pad_to_multiple_of)
    lists = sequences.as_lists(whole)
    return padding.padded_ints(collator.tokenizer, lists, width, collator.label_pad_token_id)


def _sequence_to_sequence(collator: Any, columns: Columns, count: int) -> Any:
    labels = columns.pop("label" if "label" in columns else "labels", None)
    batch = _pad(collator, columns, count)
    if labels is None or collator.padding in (False, "do_not_pad"):
        raise NoPlan("it is compiled for labels that are padded")
    batch["labels"] = _padded_labels(collator, labels, count, None)
    if (model := collator.model) is None:
        return batch

    def finish() -> Any:
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            made = model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])
            batch["decoder_input_ids"] = made
        return batch

    return Unfinished("the model's decoder_input_ids", finish)


def _token_classification(collator: Any, columns: Columns, count: int) -> Any:
    name = "label" if "label" in columns else "labels"
    has_labels = name in columns
    labels = columns.pop(name, None)
    batch = _pad(collator, columns, count)
    if has_labels:
        batch[name] = _padded_labels(collator, labels, count, batch["input_ids"].shape[1])
    return batch


def _language_modelling(collator: Any, columns: Columns, count: int) -> Any:
    """Pads, and leaves the rest to the collator's own code, so that its draws are its own."""
    own = type(collator).torch_call
    if _PAD not in own.__code__.co_names or "input_ids" not in columns:
        raise NoPlan("it does not pad as Stoker expects")
    batch = _pad(collator, columns, count)
    if collator.mlm and "special_tokens_mask" not in batch:
        _add_special_tokens_mask(collator.tokenizer, batch)
    names = own.__globals__ | {_PAD: lambda *arguments, **options: batch}
    finish = functools.partial(types.FunctionType(own.__code__, names), collator, [{}])
    if collator.mlm or getattr(collator, "seed", None) is not None:
        return Unfinished("masking", finish)
    return finish()


def _add_special_tokens_mask(tokenizer: Any, batch: Any) -> None:
    """Gives the collator the mask that it would compute for each row, if that is the usual one."""
    try:
        libraries.check_tokenizer(tokenizer, ("get_special_tokens_mask", "all_special_ids"))
    except NoPlan:
        return
    special = tokenizer.all_special_ids

    def example() -> tuple[Any, Any]:
        row = [*special, 7, 11]
        own = tokenizer.get_special_tokens_mask(row, already_has_special_tokens=True)
        return [int(token in special) for token in row], own

    libraries.check_rule(("mask", type(tokenizer)), "get_special_tokens_mask", example)
    mask = np.isin(ragged.array_of(batch["input_ids"]), special)
    batch["special_tokens_mask"] = torch.from_numpy(mask)


_RULES: dict[str, Rule] = {
    "DefaultDataCollator": _default,
    "DataCollatorWithPadding": _with_padding,
    "DataCollatorForSeq2Seq": _sequence_to_sequence,
    "DataCollatorForTokenClassification": _token_classification,
    "DataCollatorForLanguageModeling": _language_modelling,
}
