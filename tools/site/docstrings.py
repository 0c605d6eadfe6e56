"""Griffe extensions that fit the docstrings to mkdocstrings."""

import inspect
import re
from typing import Any

import griffe


class ExampleSections(griffe.Extension):
    """Renames `Example:` to `Examples:`, the only heading under which Griffe looks for doctests."""

    def on_instance(self, *, obj: griffe.Object, **keywords: Any) -> None:
        if obj.docstring is not None:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


class InheritedSignatures(griffe.Extension):
    """Gives a class the `__init__` that it inherits from torch, which Griffe does not read."""

    def on_class_members(self, *, cls: griffe.Class, **keywords: Any) -> None:
        if "__init__" in cls.members or not any(str(b).startswith("data.") for b in cls.bases):
            return
        method = griffe.dynamic_import(cls.path).__init__
        parameters = [
            griffe.Parameter(
                name,
                kind=griffe.ParameterKind[each.kind.name.lower()],
                default=None if each.default is each.empty else repr(each.default),
            )
            for name, each in inspect.signature(method).parameters.items()
        ]
        function = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        cls.set_member("__init__", function)
