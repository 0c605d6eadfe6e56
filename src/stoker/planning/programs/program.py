"""`Program`: a dataset's `__getitem__`, as something that is run on a whole batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.planning.parts import too_many_parts
from stoker.planning.patches import combined
from stoker.planning.programs import indexing, libraries
from stoker.planning.programs.concatenation import Concatenation
from stoker.planning.programs.datasets import DatasetEvaluator
from stoker.planning.programs.findings import Findings
from stoker.planning.programs.graph import MISS, Graph, Guard
from stoker.planning.programs.pictures import Pictures
from stoker.planning.programs.reads import Frozen, Reader
from stoker.planning.programs.values import Arrays, Objects, Tensors
from stoker.planning.refusals import GiveWay, NoPlan
from stoker.sampling.cursor import IndexArray
from stoker.transport.pool import Pool

# Once a graph has missed this often, batches differ too much to repay recording another.
_MAX_GRAPHS = 8
_INTEGERS = {int, np.int64, np.int32}


class Program:
    """Evaluates a dataset's first batch, and calls the graph of that for the later ones."""

    def __init__(
        self, dataset: Any, frozen: Frozen | None = None, *, is_part: bool = False
    ) -> None:
        """A bound program reads only `frozen`. A part of a `ConcatDataset` is read by index."""
        self.dataset = dataset
        self._frozen = frozen
        self._is_part = is_part
        self._function: Callable[[int, Any, Pool], Any] | None = None
        self._graphs = 0
        #: By `id`, each `ConcatDataset` in it with its operation.
        self._concatenations: dict[int, tuple[Any, Concatenation]] = {}
        #: What the latest evaluation met.
        self.found = Findings([])

    @property
    def is_one_graph(self) -> bool:
        """Whether one graph has all of it, so that any batch checks all that it reads."""
        return self._function is not None and not self._concatenations

    def run(self, index: Any, count: int, pool: Pool) -> tuple[Any, Pictures | None]:
        """Returns the samples, and the images in them that are still to be made."""
        if self._function is not None:
            try:
                result = self._function(count, index, pool)
            except GiveWay:
                raise
            except Exception:  # Evaluating it fails too, and names the line.
                pass
            else:
                if result is not MISS:
                    return result  # type: ignore[no-any-return]
                self._function = None
        return self._evaluate(index, count, pool)

    def _evaluate(self, index: Any, count: int, pool: Pool) -> tuple[Any, Pictures | None]:
        is_recorded = self._function is None and self._graphs < _MAX_GRAPHS
        graph = Graph(index, pool) if is_recorded else None
        reader = Reader(graph, self._frozen)
        evaluator = DatasetEvaluator(self._concatenation, count, pool, reader, graph)
        found = evaluator.found
        found.codes[libraries.of_indexing()] = None
        result = (evaluator.sample if self._is_part else evaluator.fetch)(self.dataset, index)
        images = evaluator.last_picture()
        if self._frozen is not None and not found.is_complete:
            raise NoPlan("it reads more than it did when the epoch began")
        if images is not None and not found.transformed:
            found.transformed.append(images)
        self.found = found
        self._function = None
        if graph is not None and evaluator.has_graph:
            if self._frozen is None:
                graph.guard(Guard("{}.is_unchanged()", combined(*found.codes), True))
            self._function = graph.emit(result, images)
        self._graphs += is_recorded
        return result, images

    def _concatenation(self, dataset: Any) -> Concatenation:
        if id(dataset) not in self._concatenations:
            if reason := too_many_parts(dataset):
                raise NoPlan(reason)
            self._concatenations[id(dataset)] = dataset, Concatenation(_Parts(self._frozen))
        return self._concatenations[id(dataset)][1]


class _Parts:
    """Gives the program of each part of one `ConcatDataset`."""

    def __init__(self, frozen: Frozen | None) -> None:
        self._frozen = frozen
        self._programs: dict[int, Program] = {}

    def __call__(self, part: Any) -> Program:
        if id(part) not in self._programs:
            self._programs[id(part)] = Program(part, self._frozen, is_part=True)
        return self._programs[id(part)]


def index_of(indices: Any) -> tuple[Any, int]:
    """Returns the value that stands for a batch's indices, and their number."""
    kind = type(indices)
    if kind is IndexArray:
        return indexing.ints_of(indices.array, int), len(indices.array)
    index: Any = None
    if kind in (list, tuple, range) and indices and _INTEGERS.issuperset(map(type, indices)):
        is_numpy = set(map(type, indices)) == {np.int64}
        index = Arrays(np.array(indices)) if is_numpy else Objects(list(indices))
    elif kind is np.ndarray and indices.ndim == 1 and indices.dtype.type in _INTEGERS:
        index = Arrays(indices.copy())
    elif kind is torch.Tensor and indices.ndim == 1 and indices.dtype is torch.int64:
        index = Tensors(indices.clone()) if indices.is_cpu else None
    if index is None or not len(indices):
        raise GiveWay("its indices are not a sequence of integers")
    return indexing.as_index(len(indices), index), len(indices)
