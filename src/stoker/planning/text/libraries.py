"""Checking that the code of datasets and transformers which a rule bypasses is their own."""

import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

from stoker.diagnostics.data_warnings import warn
from stoker.objects.comparison import batch_signature
from stoker.planning.attributes import MISSING, class_attribute
from stoker.planning.patches import Attribute, LibraryCode
from stoker.planning.refusals import NoPlan

# The modules of the classes that all tokenizers share, in versions 4 and 5.
_TOKENIZER_MODULES = tuple(
    f"transformers.tokenization_{name}"
    for name in ("utils_base", "utils_fast", "utils_tokenizers", "utils", "python")
)
_TOKEN_METHODS = ("__getattr__", "convert_tokens_to_ids", "_convert_token_to_id_with_added_voc")

_checked: dict[Hashable, LibraryCode] = {}
_verdicts: dict[Hashable, bool] = {}


def check_code(roots: tuple[Attribute, ...], modules: tuple[str, ...]) -> None:
    """Raises `NoPlan` unless each attribute is absent, or is defined in one of these modules."""
    if roots in _checked and _checked[roots].is_unchanged():
        return
    for owner, name in roots:
        is_class = isinstance(owner, type)
        value = class_attribute(owner, name) if is_class else vars(owner).get(name, MISSING)
        value = value.fget if type(value) is property else value
        if type(value) is types.FunctionType:
            is_own = value.__globals__["__name__"] in modules and value.__code__.co_name == name
        else:
            is_own = value is MISSING or (isinstance(value, type) and value.__module__ in modules)
        if not is_own:
            raise NoPlan(f"{owner.__name__}.{name} has been replaced or overridden")
    _checked[roots] = LibraryCode(roots, [])


def check_tokenizer(tokenizer: Any, names: tuple[str, ...], others: tuple[str, ...] = ()) -> None:
    """Raises `NoPlan` unless these methods of a tokenizer are the usual ones, or from `others`."""
    kind = type(tokenizer)
    base = sys.modules.get(_TOKENIZER_MODULES[0])
    if base is None or not issubclass(kind, base.PreTrainedTokenizerBase):
        raise NoPlan(f"{kind.__name__} is not a tokenizer")
    if not str(kind.__module__).startswith("transformers."):
        raise NoPlan(f"{kind.__name__} is not one of transformers' own tokenizers")
    if replaced := vars(tokenizer).keys() & names:
        raise NoPlan(f"the tokenizer's {replaced.pop()} has been replaced")
    check_code(tuple((kind, name) for name in names), _TOKENIZER_MODULES + others)


def has_token(tokenizer: Any, name: str) -> bool:
    """Returns whether `name` is a special token or its id, and reading it runs only usual code."""
    try:
        check_tokenizer(tokenizer, _TOKEN_METHODS)
    except NoPlan:
        return False
    is_plain = class_attribute(type(tokenizer), name) is MISSING
    return is_plain and name.removesuffix("_id") in tokenizer.SPECIAL_TOKENS_ATTRIBUTES


def check_rule(key: Any, what: str, results: Callable[[], tuple[Any, Any]]) -> None:
    """Raises `NoPlan` unless a rule's result for an example was the library's, at its first use."""
    if key not in _verdicts:
        _verdicts[key] = agrees(what, *results())
    if not _verdicts[key]:
        raise NoPlan(f"the installed {what} gives other values than Stoker's version")


def agrees(what: str, ours: Any, theirs: Any) -> bool:
    """Returns whether a rule's result is the library's, and warns if it is not."""
    if batch_signature(ours) == batch_signature(theirs):
        return True
    warn(
        "plan-mismatch",
        f"The installed {what} gives other values than Stoker's version of it, so it runs as "
        "written. Please report this; optimize=False skips the check.",
    )
    return False
