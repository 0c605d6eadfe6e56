"""`Nesting`, the `Subset`s around a dataset, and the way of a batch's indices through them."""

import copy
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from stoker.planning.recognisers import check_methods
from stoker.planning.shared_memory import Keep
from stoker.planning.source import NoPlan, as_block
from stoker.planning.wrappers import check_indices, select
from stoker.sampling.cursor import IndexArray
from stoker.sampling.orders import Block


class Nesting:
    """The `subsets` that lead from the `outer` dataset to the `inner` one. There may be none."""

    def __init__(self, dataset: Any) -> None:
        self.outer = dataset
        self.subsets: list[Any] = []
        while type(dataset) is Subset:
            check_methods(dataset)
            check_indices(dataset)
            self.subsets.append(dataset)
            dataset = dataset.dataset
        self.inner = dataset

    def inner_indices(self, indices: Any) -> tuple[Block, type]:
        """Returns the indices that the inner dataset would be given, and their type."""
        for subset in self.subsets:
            block = as_block(indices)
            chosen = subset.indices
            if type(chosen) in (list, tuple):
                indices = list(map(chosen.__getitem__, block.tolist()))
            else:
                indices = select(chosen, block)
                indices = IndexArray(indices) if type(chosen) is range else indices
                if type(chosen) is torch.Tensor:
                    raise NoPlan("its Subset's indices are a tensor; a list would be compiled")
        return as_block(indices), _index_type(indices)

    def around(self, dataset: Any) -> Any:
        """Returns another dataset inside subsets with the same indices."""
        for subset in reversed(self.subsets):
            dataset = Subset(dataset, subset.indices)
        return dataset

    def bound(self, dataset: Any, keep: Keep) -> "Nesting":
        """Returns copies of the subsets, with the indices that they have now, around a dataset."""
        made = Nesting(dataset)
        for subset in reversed(self.subsets):
            twin = copy.copy(subset)
            twin.dataset = made.outer
            twin.indices = keep(subset.indices)
            made.subsets.insert(0, twin)
            made.outer = twin
        return made

    def is_unchanged(self) -> bool:
        """Returns whether each subset still holds the same dataset, and reads it as usual."""
        return not self.subsets or all(
            type(subset) is Subset and subset.dataset is held and "__getitems__" not in vars(subset)
            for subset, held in zip(self.subsets, [*self.subsets[1:], self.inner], strict=True)
        )


def _index_type(indices: Any) -> type:
    """The type that the method would be given. NumPy's integers divide and convert otherwise."""
    if type(indices) is IndexArray or type(indices) is range:
        return int
    kinds = set(map(type, indices if type(indices) in (list, tuple) else indices[:1]))
    if kinds not in ({int}, {np.int64}):
        raise NoPlan("its indices are not all Python's ints, or all NumPy's int64")
    return kinds.pop()
