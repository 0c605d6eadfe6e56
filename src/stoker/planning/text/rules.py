"""Finding the rule for a function, a method or a callable object of transformers."""

import functools
import sys
import types
from typing import Any

from stoker.planning.attributes import class_attribute
from stoker.planning.programs.extensions import Rule
from stoker.planning.text import collators, padding, tokenizing


def rule_for(function: Any) -> Rule | None:
    """Returns the rule, if there is one. It checks the library's code at each call."""
    owner = function
    name = "__call__"
    if type(function) is types.MethodType:
        owner = function.__self__
        name = getattr(function.__func__, "__name__", "")
        if class_attribute(type(owner), name) is not function.__func__:
            return None
    base = sys.modules.get("transformers.tokenization_utils_base")
    if base is None or not issubclass(type(owner), base.PreTrainedTokenizerBase):
        operation = collators.rule_for(function)
        return None if operation is None else Rule(operation)
    if name in ("__call__", "encode", "encode_plus"):
        return Rule(functools.partial(tokenizing.encode, owner, name), tokenizes=True)
    return Rule(functools.partial(padding.pad, owner)) if name == "pad" else None
