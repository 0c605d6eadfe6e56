"""A fast tokenizer's calls, with one call of its backend for all of a batch's texts."""

import contextlib
import os
import sys
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from stoker.fetching.numbers import read_numbers
from stoker.planning.programs import ragged, samples
from stoker.planning.programs.extensions import TRIAL
from stoker.planning.programs.values import Local, Objects, Ragged, Samples, Varying, atoms
from stoker.planning.refusals import NoPlan
from stoker.planning.text import libraries, padding

_METHODS = (
    *("__call__", "encode", "encode_plus", "_call_one", "_encode_plus", "_batch_encode_plus"),
    *("batch_encode_plus", "_convert_encoding", "set_truncation_and_padding"),
)
OPTIONS = {
    *("add_special_tokens", "padding", "truncation", "max_length", "pad_to_multiple_of"),
    *("padding_side", "return_tensors", "return_token_type_ids", "return_attention_mask"),
    *("return_special_tokens_mask", "verbose"),
}
# In version 4, these override methods only to check an option that is not compiled.
_CHECKING_MODULES = tuple(
    f"transformers.models.{name}.tokenization_{name}_fast" for name in ("gpt2", "roberta", "bart")
)
#: For each key of a result, the attribute of the backend's encoding.
_FIELDS = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
}
_KINDS: dict[Any, type] = {None: list, "pt": torch.Tensor, "np": np.ndarray}
_TOO_LONG = "sequence-length-is-longer-than-the-specified-maximum"
_PARALLELISM = "TOKENIZERS_PARALLELISM"


def encode(
    tokenizer: Any, method: str, count: int, /, text: Any, text_pair: Any = None, **options: Any
) -> Any:
    """`tokenizer(text)`, `encode` or `encode_plus`, of each sample's text or of a list of all."""
    backend = backend_of(tokenizer)
    if others := options.keys() - OPTIONS:
        raise NoPlan(f"the keyword {others.pop()} is not compiled")
    if any(isinstance(value, Varying) for value in options.values()):
        raise NoPlan("its options may differ between samples")
    atoms(Objects(list(options.values())), 0)
    kind = _KINDS[options.get("return_tensors")]
    is_listed = type(text) is Samples
    if text_pair is not None and is_listed != (type(text_pair) is Samples):
        raise NoPlan("it is compiled for strings")
    texts = _strings(text, count)
    pairs = None if text_pair is None else _strings(text_pair, count)
    if is_listed:
        if method != "__call__" or kind is not torch.Tensor:
            raise NoPlan('for a list, it is compiled with return_tensors="pt"')
        return _with_tensors(tokenizer(texts, pairs, **options | {"return_tensors": None}), count)
    # The tokenizer's own call checks the options, sets the backend up, and shows the result's form.
    first = getattr(tokenizer, method)(texts[0], pairs and pairs[0], **options)
    inputs = (
        texts if pairs is None else [(a, b) if b else a for a, b in zip(texts, pairs, strict=True)]
    )
    encodings = _encoded(backend, inputs, options.get("add_special_tokens", True))
    lengths = np.fromiter(map(len, encodings), np.int64, count)
    will_warn = options.get("max_length") is None and not tokenizer.deprecation_warnings.get(
        _TOO_LONG
    )
    if will_warn and int(lengths.max()) > tokenizer.model_max_length:
        raise NoPlan("the tokenizer warns of a sequence that is too long")
    if kind is not list and not lengths.all():
        raise NoPlan("a text has no tokens")
    fields = {}
    for name, own in ({"input_ids": first} if method == "encode" else first).items():
        rows = list(map(attrgetter(_FIELDS[name]), encodings))
        numbers = read_numbers(rows)
        flat = ragged.as_ragged(Objects(rows), count).flat if numbers is None else numbers
        is_alike = kind is list or own.dtype in (torch.int64, np.int64)
        if not is_alike or (own != rows[0] if kind is list else own.tolist() != rows[:1]):
            raise NoPlan("the installed tokenizer gives other values than its backend")
        fields[name] = Ragged(flat, lengths, kind, is_row=kind is not list)
    return fields["input_ids"] if method == "encode" else Local(fields, first)


def _strings(value: Any, count: int) -> list[str]:
    strings = atoms(value.value if type(value) is Samples else value, count)
    if set(map(type, strings)) != {str}:
        raise NoPlan("it is compiled for strings")
    return strings


def _with_tensors(encoding: Any, count: int) -> Any:
    padding.encoding_class()
    for name, rows in encoding.items():
        encoding[name] = samples.new_tensor(count, Samples(Objects(rows)))
    return encoding


def _encoded(backend: Any, inputs: list[Any], add_special_tokens: Any) -> list[Any]:
    """Returns what the backend gives for each input alone, though with no offsets."""
    encode_batch = getattr(backend, "encode_batch_fast", backend.encode_batch)
    setting = backend.padding
    if setting is None or setting["length"] is not None:
        return encode_batch(inputs, add_special_tokens=add_special_tokens)  # type: ignore[no-any-return]
    if setting["pad_to_multiple_of"] is not None:
        raise NoPlan("padding each text to a multiple is not compiled")
    with without_padding(backend):  # A text alone is the longest of its batch.
        return encode_batch(inputs, add_special_tokens=add_special_tokens)  # type: ignore[no-any-return]


@contextlib.contextmanager
def without_padding(backend: Any) -> Iterator[None]:
    """Turns a backend's padding off for a block."""
    if (setting := backend.padding) is None:
        yield
        return
    backend.no_padding()
    try:
        yield
    finally:
        backend.enable_padding(**setting)


def backend_of(tokenizer: Any) -> Any:
    """Returns the tokenizer of the library `tokenizers`, if it gives the same for the same text."""
    libraries.check_tokenizer(tokenizer, _METHODS, _CHECKING_MODULES)
    backend = vars(tokenizer).get("_tokenizer")
    if "tokenizers" not in sys.modules or type(backend) is not sys.modules["tokenizers"].Tokenizer:
        raise NoPlan(f"{type(tokenizer).__name__} is not a fast tokenizer")
    model = backend.model
    if getattr(model, "dropout", None) or getattr(model, "alpha", None):
        raise NoPlan("the tokenizer draws at random")
    if (undo := TRIAL.get()) is not None:
        for step in (backend.normalizer, backend.pre_tokenizer):
            try:
                step and step.__getstate__()
            except Exception:
                raise NoPlan("the tokenizer has a step that is written in Python") from None
        undo.callback(_set_up, backend, backend.padding, backend.truncation)
        # Once its threads have run, the library warns or hangs in a forked process.
        if (setting := os.environ.get(_PARALLELISM)) != "false":
            undo.callback(_set_parallelism, setting)
            _set_parallelism("false")
    return backend


def _set_up(backend: Any, padding: Any, truncation: Any) -> None:
    if padding is None:
        backend.no_padding()
    else:
        backend.enable_padding(**padding)
    if truncation is None:
        backend.no_truncation()
    else:
        backend.enable_truncation(**truncation)


def _set_parallelism(value: str | None) -> None:
    if value is None:
        os.environ.pop(_PARALLELISM, None)
    else:
        os.environ[_PARALLELISM] = value
