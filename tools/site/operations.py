"""The list of compiled operations, read from the registries that the planner uses.

To list another registry, write a function that yields its names as `(group, name)`, and decorate it
with `@section`. Its docstring is the text above its list.
"""

import builtins
import inspect
import os.path
from collections.abc import Callable, Iterable, Iterator

from stoker.planning.caching import effects
from stoker.planning.calls import pillow_rules
from stoker.planning.programs import calls, text
from stoker.planning.vision import lookup, presets
from stoker.planning.vision.stages import containers  # Importing it registers the last stage.

Names = Iterator[tuple[str, str]]

SECTIONS: dict[str, Callable[[], Names]] = {}


def section(title: str) -> Callable[[Callable[[], Names]], Callable[[], Names]]:
    """Registers a function as a section of the page."""
    return lambda function: SECTIONS.setdefault(title, function)


def _by_package(classes: Iterable[type]) -> Names:
    for kind in classes:
        version = ".v2" if ".v2." in kind.__module__ else ""
        yield f"`torchvision.transforms{version}`", kind.__name__


@section("Image transforms")
def transforms() -> Names:
    """Stoker fuses these transforms, in any nesting of `Compose`.
    [Some options](images.md#transforms) make one run as written."""
    yield from _by_package(containers.STAGES)


@section("Conversions to tensors")
def conversions() -> Names:
    """Stoker turns any run of these into one lookup table for each channel."""
    yield from _by_package([*lookup._CONVERSIONS, *lookup._POINTWISE])
    yield from (("`timm.data.transforms`", name) for name in lookup._TIMMS_CONVERSIONS)


@section("Presets of pretrained weights")
def weight_presets() -> Names:
    """Stoker fuses what `weights.transforms()` returns, if it is one of these."""
    yield from (("torchvision", kind.__name__) for kind in presets.PRESETS)


@section("Image functions")
def image_functions() -> Names:
    """Stoker compiles these calls inside [code that runs for each sample](own-datasets.md).
    That page also has the rules for opening images, `to_tensor`, `MixUp` and `np.load`."""
    for rule in pillow_rules.DEFINITIONS:
        is_method = inspect.isclass(rule.owner)
        group = "Methods of a Pillow image" if is_method else f"`{rule.owner.__name__}`"
        yield group, rule.name


@section("Functions in `__getitem__`")
def functions() -> Names:
    """Stoker runs these once for a whole batch, in [your own `Dataset`](own-datasets.md)."""
    for module, name in calls.FUNCTIONS_AT:
        yield "`os.path`" if module is os.path else f"`{module.__name__}`", name
    yield from (("`PIL.Image`", name) for name in calls.PILLOW)
    for name, value in vars(builtins).items():
        if id(value) in calls.FUNCTIONS and not name.startswith("_"):
            yield "Python's builtins", name


@section("Methods in `__getitem__`")
def methods() -> Names:
    """Stoker runs these methods once for a whole batch too."""
    for name in calls.METHODS:
        is_for_strings = name in text.STRING_METHODS
        yield "Strings" if is_for_strings else "Tensors, arrays, tables, images, containers", name


@section("Functions that the cache keeps")
def repeatable_functions() -> Names:
    """With [`cache=`](cache.md), Stoker knows that these depend only on their arguments and files.
    So do ufuncs, fast tokenizers, and the methods of strings, arrays, tensors and images."""
    for modules in effects.DECLARED.values():
        yield from ((f"`{module}`", name) for module in modules for name in modules[module].split())


def markdown() -> str:
    """Returns each section as a heading, a sentence and a list."""
    lines = []
    for title, function in SECTIONS.items():
        groups: dict[str, set[str]] = {}
        for group, name in function():
            groups.setdefault(group, set()).add(name)
        lines += [f"## {title}", "", inspect.getdoc(function), ""]
        for group, names in groups.items():
            listed = ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))
            lines.append(f"- **{group}**: {listed}")
        lines.append("")
    return "\n".join(lines)
