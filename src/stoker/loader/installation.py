"""Routing torch's own loaders through Stoker.

The method that makes an iterator is replaced in place. That reaches subclasses, and libraries that
imported the class earlier, which rebinding its name would not.
"""

from collections.abc import Mapping
from typing import Any

from torch.utils import data

from stoker import _torch
from stoker.loader.dataloader import DataLoader
from stoker.loader.engine import Engine
from stoker.loader.options import DEFAULTS, INSTALLED

_ENGINE = "_stoker_engine"
_original: Any = None
#: Those that `install` was given, while it is in force.
installed_options: dict[str, Any] = {}


def install(**options: Any) -> None:
    """Make every torch `DataLoader` in this process run on Stoker, from its next iterator on.

    Args:
        **options: Stoker's own keywords, for all of those loaders. A `stoker.DataLoader` keeps its
            own. A second call replaces those of the first.
    """
    global _original
    options = checked_options("install()", options)
    installed_options.clear()
    installed_options.update(options)

    def iterate(loader: data.DataLoader[Any]) -> Any:
        fields = vars(loader)
        fields[INSTALLED] = fitting(options, loader)
        if _ENGINE not in fields:
            fields[_ENGINE] = Engine()
        return fields[_ENGINE].iterate(loader)

    replaced = _torch.replace_iterator_factory(iterate)
    _original = _original or replaced


def checked_options(taker: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Stoker's own keywords, for loaders that do not exist yet."""
    if unknown := options.keys() - DEFAULTS.keys():
        raise TypeError(f"{taker} takes {', '.join(DEFAULTS)}, and not {', '.join(unknown)}")
    checked = DataLoader(data.Dataset[Any](), num_workers=1, **options)
    return {name: getattr(checked, name) for name in options}


def fitting(options: dict[str, Any], loader: data.DataLoader[Any]) -> dict[str, Any]:
    """Those that this loader can use."""
    unusable = {
        "concurrency": isinstance(loader.dataset, data.IterableDataset),
        "executor": not loader.num_workers,
    }
    return {name: value for name, value in options.items() if not unusable.get(name)}


def engine_of(loader: object) -> Engine | None:
    """Of a loader of ours, or of any other that has been iterated under `install`."""
    fields = getattr(loader, "__dict__", {})
    return fields.get("_engine" if isinstance(loader, DataLoader) else _ENGINE)


def uninstall() -> None:
    """Undo `install`. Iterators that exist, and so persistent workers, go on as they are."""
    global _original
    installed_options.clear()
    if _original is not None:
        _torch.replace_iterator_factory(_original)
        _original = None
