"""Lightning loads a state into any loader that takes one, unasked.

Its runs must not fail, or lose an epoch, where they work with torch's loader.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from stoker.diagnostics.errors import StateError
from stoker.loader.engine import Engine


def is_lightning(module: str) -> bool:
    return module.startswith(("lightning.", "pytorch_lightning."))


def load_for_lightning(loader: DataLoader[Any], engine: Engine, state: Mapping[str, Any]) -> None:
    try:
        engine.load(loader, state)
    except StateError as error:
        message = f"The checkpoint's loader state is not used, so the epoch begins anew: {error}"
        engine.ledger.warner.warn("lightning", message)
        return
    # After a checkpoint on the last batch, its next pass over the loader is the next epoch.
    with contextlib.suppress(TypeError, NotImplementedError):
        if (position := (engine.ledger.loaded or {}).get("position")) and position[
            "delivered"
        ] >= len(loader):
            engine.ledger.wanted = position["epoch"] + 1
