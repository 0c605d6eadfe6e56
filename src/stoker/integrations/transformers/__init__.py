"""A `transformers.Trainer` whose loaders are Stoker's, and whose resume is exact.

`trainer` builds the loaders with the Accelerate adapter, and saves each rank's position. `resuming`
steers the Trainer's own loop back to it.
"""

from stoker.integrations.transformers.trainer import Trainer

__all__ = ["Trainer"]
