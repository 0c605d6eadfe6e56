"""Routing torch's own loaders through Stoker.

The method that makes an iterator is replaced in place. That reaches subclasses, and libraries that
imported the class earlier, which rebinding its name would not.
"""

from typing import Any

from torch.utils import data

from stoker import _torch
from stoker.loader.dataloader import DataLoader
from stoker.loader.engine import Engine
from stoker.loader.options import DEFAULTS, INSTALLED

_original: Any = None


def install(**options: Any) -> None:
    """Make every torch `DataLoader` in this process run on Stoker, from its next iterator on.

    Args:
        **options: Stoker's own keywords, for all of those loaders. A `stoker.DataLoader` keeps its
            own. A second call replaces those of the first.
    """
    global _original
    if unknown := options.keys() - DEFAULTS.keys():
        raise TypeError(f"install() takes {', '.join(DEFAULTS)}, and not {', '.join(unknown)}")
    checked = DataLoader(data.Dataset[Any](), **options)
    options = {name: getattr(checked, name) for name in options}

    def iterate(loader: data.DataLoader[Any]) -> Any:
        fields = vars(loader)
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        fields[INSTALLED] = options | ({"concurrency": 1} if is_stream else {})
        if "_stoker_engine" not in fields:
            fields["_stoker_engine"] = Engine()
        return fields["_stoker_engine"].iterate(loader)

    replaced = _torch.replace_iterator_factory(iterate)
    _original = _original or replaced


def uninstall() -> None:
    """Undo `install`. Iterators that exist, and so persistent workers, go on as they are."""
    global _original
    if _original is not None:
        _torch.replace_iterator_factory(_original)
        _original = None
