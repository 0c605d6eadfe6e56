"""`Lookup`, the program of a dataset that is only data: a list, or a `datasets.Dataset`."""

from typing import Any

import numpy as np
import torch

from stoker.diagnostics.explanation import Step
from stoker.planning.programs import extensions
from stoker.planning.programs.program import Program
from stoker.planning.programs.values import DEFAULT_DTYPE, Objects
from stoker.sampling.orders import Block
from stoker.transport.pool import Pool


def is_looked_up(dataset: Any) -> bool:
    """Returns whether `Lookup` reads this dataset."""
    return type(dataset) in (list, tuple) or extensions.is_table(dataset)


def _look_up(dataset: Any, index: Any) -> Any:
    return dataset[index]


class Lookup(Program):
    """Reads a batch's samples where there is no `__getitem__` to evaluate. It is never bound."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.name = type(dataset).__name__
        self.code = _look_up.__code__
        self.fits_snapshot = False
        self.uses_sequences = False
        self.uses_extensions = extensions.is_table(dataset)
        self._uses_pandas = False

    def run(self, indices: Block, kind: type, pool: Pool) -> tuple[Any, None]:
        DEFAULT_DTYPE.set(torch.get_default_dtype())
        if type(self.dataset) in (list, tuple):
            return Objects(list(map(self.dataset.__getitem__, indices.tolist()))), None
        return extensions.rows_of(self.dataset, indices.astype(np.int64), together=True), None

    def step(self) -> Step:
        return Step(self.name, "read from Arrow's columns" if self.uses_extensions else "indexed")

    def needs_fork(self) -> None:
        return None
