"""The public loader."""

import copy
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import BaseContext
from typing import Any, Self, TypeVar

import torch
from torch.utils import data

from stoker.diagnostics.explanation import Explanation
from stoker.diagnostics.stats import Stats
from stoker.loader import checkpoints
from stoker.loader.engine import Engine
from stoker.loader.options import whole_number
from stoker.loader.prefetching import PrefetchingIterator
from stoker.planning.cache import parse_size

T_co = TypeVar("T_co", covariant=True)


class DataLoader(data.DataLoader[T_co]):
    """Gives the batches that `torch.utils.data.DataLoader` gives, sooner.

    It takes all of torch's arguments, with torch's meaning, and:

    Args:
        seed: Makes the order and every sample's random draws depend on this number and the epoch
            alone: not on the workers, the batch size or the global generators.
        optimize: Whether datasets that Stoker knows are read a batch at a time. With `False`,
            the dataset is called exactly as torch calls it. The batches are the same.
        cache: Memory in which to keep decoded images between epochs: bytes, or a size like `"8GB"`.
        skip_errors: How many failing samples one epoch may leave out.
    """

    # Frameworks rebuild a loader by matching these names to attributes, so each is spelled out,
    # and stored under its own name.
    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        optimize: bool = True,
        cache: int | str = 0,
        skip_errors: int = 0,
    ) -> None:
        if not isinstance(optimize, bool):
            raise TypeError(f"optimize should be True or False, but got optimize={optimize!r}")
        parse_size(cache)
        seed = None if seed is None else whole_number("seed", seed)
        skip_errors = whole_number("skip_errors", skip_errors, 0)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.seed = seed
        self.optimize = optimize
        self.cache = cache
        self.skip_errors = skip_errors
        self._engine = Engine()

    def __iter__(self) -> Any:
        iterator: Any = super().__iter__()
        return iterator.for_the_loop() if type(iterator) is PrefetchingIterator else iterator

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as plain data."""
        return checkpoints.save(self, self._engine.ledger)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state` at the next batch, as the loader that saved it would have.

        Without `seed=`, this also restores the global generators that the loader uses.

        Raises:
            StateError: If the state is damaged or does not fit. Nothing has been changed then.
        """
        self._engine.load(self, state)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` gives, and tell the sampler and the dataset."""
        epoch = whole_number("epoch", epoch, 0)
        self._engine.ledger.set_epoch(self, epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def stats(self) -> Stats:
        """The figures of the running epoch, or else of the last one."""
        return self._engine.stats()

    def explain(self) -> Explanation:
        """Say how a new epoch's batches would be made, and what holds them back."""
        return self._engine.explain(self)

    def close(self) -> None:
        """Stop every worker and free pooled memory. Delivered batches stay valid.

        Open iterators raise from then on. The loader itself can be iterated again.
        """
        self._engine.close()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_engine": copy.copy(self._engine)}

    def _get_iterator(self) -> Any:
        return self._engine.iterate(self)
