"""A `transformers.Trainer` whose loaders are Stoker's, and whose resume is exact."""

from stoker.integrations.transformers.trainer import Trainer

__all__ = ["Trainer"]
