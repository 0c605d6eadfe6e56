"""Keeping a fast tokenizer's result for each text, where a call's whole result cannot be kept.

A `collate_fn` never tokenizes the same list twice, but it meets each text in every epoch. So
transformers' own code is run, on a backend whose `encode_batch` looks each text up in the cache.
"""

import contextlib
import functools
import pickle
import struct
import types
from time import perf_counter
from typing import Any

import torch

from stoker.fetching.numbers import read_numbers
from stoker.planning.attributes import class_attribute, module_of
from stoker.planning.caching import memoizer
from stoker.planning.caching.cache import Cache
from stoker.planning.caching.effects import is_tokenizer
from stoker.planning.caching.recording import HIDDEN
from stoker.planning.caching.summaries import Summariser, digest
from stoker.planning.calls.dispatch import DECLINED, Rule
from stoker.planning.refusals import NoPlan
from stoker.planning.text import padding, tokenizing

_WHAT = "the tokens of each text"
_METHODS = ("__call__", "encode", "encode_plus", "batch_encode_plus")
# Fewer characters in a call are tokenized as quickly as the tokenizer is checked for changes.
_MIN_CHARACTERS = 256
# An entry's header has the time that the text took, and then the tokenizer's digest.
_SECONDS = struct.Struct("=d")


def rules_for(cache: Cache, objects: list[Any]) -> list[tuple[Any, Rule]]:
    """Returns a rule for each method by which the fast tokenizers among `objects` encode."""
    found = [o for o in objects if module_of(o).startswith("transformers.") and is_tokenizer(o)]
    methods = {class_attribute(type(each), name) for each in found for name in _METHODS}
    return [
        (method, functools.partial(_tokenize, cache, found, method))
        for method in methods
        if type(method) is types.FunctionType
    ]


def _tokenize(
    cache: Cache, known: list[Any], method: Any, tokenizer: Any, /, *texts: Any, **options: Any
) -> Any:
    """Calls a method on a shallow copy of the tokenizer, which has the caching backend."""
    number = next((n for n, each in enumerate(known) if each is tokenizer), None)
    # A recorded call is about to store what it makes of these tokens.
    if number is None or HIDDEN.get() or (active := memoizer.ACTIVE.get()) is None:
        return DECLINED
    try:
        backend = tokenizing.backend_of(tokenizer)
        padding.encoding_class()
    except NoPlan:
        return DECLINED
    caching = _CachingBackend(backend, cache, active.summariser, number)
    fields = vars(tokenizer) | {"_tokenizer": caching}
    copy = object.__new__(type(tokenizer))
    vars(copy).update(fields)
    try:
        if method.__name__ == "__call__" and _gives_rows_as_tensors(texts, options):
            return _with_tensors(method(copy, *texts, **options | {"return_tensors": None}))
        return method(copy, *texts, **options)
    finally:
        # A multilingual tokenizer sets its language at each call.
        changed = {name: new for name, new in vars(copy).items() if fields.get(name) is not new}
        vars(tokenizer).update(changed)


def _gives_rows_as_tensors(texts: tuple[Any, ...], options: dict[str, Any]) -> bool:
    is_listed = len(texts) in (1, 2) and type(texts[0]) in (list, tuple)
    kind = options.get("return_tensors")
    return is_listed and type(kind) is str and kind == "pt" and options.keys() <= tokenizing.OPTIONS


def _with_tensors(encoding: Any) -> Any:
    """Does what `convert_to_tensors` does, sooner for each field whose rows have one length."""
    for name, rows in encoding.items():
        if (numbers := read_numbers(rows)) is not None and len(set(map(len, rows))) == 1:
            encoding[name] = torch.tensor(numbers.reshape(len(rows), -1))
    return encoding.convert_to_tensors("pt")


class _CachingBackend:
    """Stands for a `tokenizers.Tokenizer`, and keeps each text's unpadded encoding in the cache."""

    def __init__(self, backend: Any, cache: Cache, summariser: Summariser, number: int) -> None:
        """`number` is the tokenizer's place among those of the dataset and its `collate_fn`."""
        vars(self).update(_backend=backend, _cache=cache, _summariser=summariser, _number=number)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._backend, name, value)

    def encode_batch(self, inputs: Any, **options: Any) -> Any:
        """Returns what the backend's `encode_batch` would."""
        backend = self._backend
        version = None
        if _count_characters(inputs) >= _MIN_CHARACTERS:
            with contextlib.suppress(Exception):  # A step that is written in Python has no state.
                version = digest(self._summariser.of_backend(backend))
        if version is None:
            return backend.encode_batch(inputs, **options)
        # These may differ between one batch's calls, as the languages of a translation do.
        processor = backend.post_processor
        template = None if processor is None else processor.__getstate__()
        settings = [backend.truncation, backend.encode_special_tokens, template, options]
        prefix = f"tokens {self._number} {digest(settings).hex()} "
        keys = [f"{prefix}{each!r}".encode() for each in inputs]
        encodings = [self._look_up(key, version) for key in keys]
        if missing := [place for place, found in enumerate(encodings) if found is None]:
            start = perf_counter()
            with tokenizing.without_padding(backend):
                made = backend.encode_batch([inputs[place] for place in missing], **options)
            header = _SECONDS.pack((perf_counter() - start) / len(made)) + version
            for place, encoding in zip(missing, made, strict=True):
                encodings[place] = encoding
                self._cache.count_miss(_WHAT, len(header) + len(body := pickle.dumps(encoding)))
                self._cache.store.put(keys[place], header, body)
        _pad(encodings, backend.padding)
        return encodings

    def _look_up(self, key: bytes, version: bytes) -> Any:
        store = self._cache.store
        if (entry := store.get(key)) is None or entry.header[_SECONDS.size :] != version:
            return None
        body = bytes(entry.body)
        if not store.is_intact(entry):
            return None
        (seconds,) = _SECONDS.unpack_from(entry.header)
        self._cache.count_hit(_WHAT, len(entry.header) + len(body), seconds)
        return pickle.loads(body)


def _count_characters(texts: Any) -> float:
    """Returns the length of all strings in nested lists, or NaN if these hold anything else."""
    if type(texts) is str:
        return len(texts)
    return sum(map(_count_characters, texts)) if type(texts) in (list, tuple) else float("nan")


def _pad(encodings: list[Any], setting: dict[str, Any] | None) -> None:
    """Pads a batch's encodings in place, as a backend with this `padding` does."""
    if setting is None:
        return
    length = max(map(len, encodings)) if setting["length"] is None else setting["length"]
    length = padding.rounded_up(length, setting["pad_to_multiple_of"] or None)
    filling = {name: setting[name] for name in ("direction", "pad_id", "pad_type_id", "pad_token")}
    for encoding in encodings:
        encoding.pad(length, **filling)
