"""The body of the API reference: a mkdocstrings directive for each public name."""

import ast
import inspect
from pathlib import Path

from torch.utils import data

import stoker


def _section_of(obj: object) -> str:
    if obj in (stoker.DataLoader, stoker.Stats, stoker.Explanation):
        return "The loader"
    if obj in (stoker.install, stoker.uninstall):
        return "Running torch's loaders on Stoker"
    if inspect.isclass(obj) and issubclass(obj, BaseException):
        return "Errors and warnings"
    if inspect.isclass(obj) and issubclass(obj, data.Sampler):
        return "Samplers"
    return "Datasets and collation"


def _adapters() -> list[str]:
    """Reads each adapter's `__all__` from its source, since importing it needs its framework."""
    paths = []
    for file in sorted(Path(stoker.__file__).parent.glob("integrations/*/__init__.py")):
        for node in ast.parse(file.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                module = f"stoker.integrations.{file.parent.name}"
                paths += [f"{module}.{name}" for name in ast.literal_eval(node.value)]
    return paths


def markdown() -> str:
    """Returns the sections for `stoker.__all__` and the adapters."""
    sections: dict[str, list[str]] = {"The loader": [], "Running torch's loaders on Stoker": []}
    from_torch = []
    for name in stoker.__all__:
        if (obj := getattr(stoker, name)) is getattr(data, name, None):
            from_torch.append(f"`{name}`")
        else:
            sections.setdefault(_section_of(obj), []).append(f"::: stoker.{name}")
    sections["Errors and warnings"] = sections.pop("Errors and warnings")
    in_full = "    options: {show_root_full_path: true, members: false}"
    sections["Adapters"] = [f"::: {path}\n{in_full}" for path in _adapters()]
    sections["From torch, unchanged"] = [f"`stoker` also exports {', '.join(from_torch)}."]
    return "\n\n".join(f"## {title}\n\n" + "\n\n".join(body) for title, body in sections.items())
