"""Loading a state that Lightning passes to any loader with a `load_state_dict`, unasked.

Lightning's runs must not fail, or lose an epoch, where they work with torch's loader.
"""

import contextlib
import sys

from stoker._types import AnyLoader
from stoker.diagnostics.errors import StateError
from stoker.loader.engine import Engine


def is_called_by_lightning() -> bool:
    """Returns whether Lightning called the function that calls this one.

    Lightning gives a loader no other sign, so this is the one place where the loader looks at who
    its caller is.
    """
    module: str = sys._getframe(2).f_globals.get("__name__", "")
    return module.startswith(("lightning.", "pytorch_lightning."))


def load_for_lightning(loader: AnyLoader, engine: Engine, state: object) -> None:
    """Loads a state, but only warns if it does not fit."""
    try:
        engine.load(loader, state)
    except StateError as error:
        message = f"The checkpoint's loader state is not used, so the epoch begins anew: {error}"
        engine.epochs.warner.warn("state-ignored", message)
        return
    # After a checkpoint on the last batch, Lightning's next pass over the loader is the next epoch.
    position = engine.epochs.loaded_position
    with contextlib.suppress(TypeError, NotImplementedError):  # The loader has no length.
        if position and position["delivered"] >= len(loader):
            engine.epochs.requested_epoch = position["epoch"] + 1
