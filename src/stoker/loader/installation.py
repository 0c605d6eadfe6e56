"""Routing torch's own loaders through Stoker.

The method that makes an iterator is replaced in place. That reaches subclasses, and libraries that
imported the class earlier, which rebinding its name would not.
"""

from collections.abc import Mapping
from typing import Any

from torch.utils import data

from stoker import _torch
from stoker._types import AnyLoader
from stoker.loader.dataloader import DataLoader
from stoker.loader.engine import Engine
from stoker.loader.options import DEFAULTS, INSTALLED

_ENGINE = "_stoker_engine"
_original: _torch.IteratorFactory | None = None
#: The options that `install` was given, while it is in force.
installed_options: dict[str, Any] = {}


def install(**options: Any) -> None:
    """Makes every torch `DataLoader` in this process run on Stoker, from its next iterator on.

    That includes subclasses, and the loaders that libraries build. A second call replaces the
    options of the first.

    Args:
        **options: Any of `DataLoader`'s keywords that torch lacks, such as `seed` or `cache`, for
            all of those loaders. A `stoker.DataLoader` keeps its own. A loader with no workers
            ignores `executor`, and one over an `IterableDataset` ignores `concurrency`.

    Raises:
        TypeError: If an option is unknown, or has the wrong type.
        ValueError: If an option is out of range.

    Example:
        >>> install(skip_errors=1)
        >>> list(torch.utils.data.DataLoader([1, None, 3], batch_size=3))
        [tensor([1, 3])]
        >>> uninstall()
    """
    global _original
    options = checked_options("install()", options)
    installed_options.clear()
    installed_options.update(options)

    def iterate(loader: AnyLoader) -> object:
        fields = vars(loader)
        fields[INSTALLED] = usable_options(options, loader)
        if _ENGINE not in fields:
            fields[_ENGINE] = Engine()
        return fields[_ENGINE].iterate(loader)

    replaced = _torch.replace_iterator_factory(iterate)
    _original = _original or replaced


def checked_options(caller: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns Stoker's own keywords as a loader would store them. An error names `caller`."""
    if unknown := options.keys() - DEFAULTS.keys():
        raise TypeError(f"{caller} takes {', '.join(DEFAULTS)}, and not {', '.join(unknown)}")
    checked = DataLoader(data.Dataset[Any](), num_workers=1, **options)
    return {name: getattr(checked, name) for name in options}


def usable_options(options: dict[str, Any], loader: AnyLoader) -> dict[str, Any]:
    """Returns those of Stoker's own keywords that this loader can use."""
    unusable = {
        "concurrency": isinstance(loader.dataset, data.IterableDataset),
        "executor": not loader.num_workers,
    }
    return {name: value for name, value in options.items() if not unusable.get(name)}


def engine_of(loader: object) -> Engine | None:
    """Returns the engine of Stoker's loader, or of another that was iterated under `install`."""
    fields = getattr(loader, "__dict__", {})
    return fields.get("_engine" if isinstance(loader, DataLoader) else _ENGINE)


def uninstall() -> None:
    """Undoes `install`, if it is in force.

    Iterators that exist, and so persistent workers, go on as they are.

    Example:
        >>> install()
        >>> uninstall()
        >>> type(iter(torch.utils.data.DataLoader([1]))).__module__
        'torch.utils.data.dataloader'
    """
    global _original
    installed_options.clear()
    if _original is not None:
        _torch.replace_iterator_factory(_original)
        _original = None
