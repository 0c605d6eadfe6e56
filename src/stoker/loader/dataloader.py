"""The public loader."""

from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Self, TypeVar

import torch
from torch.utils import data

from stoker.diagnostics.explanation import Explanation
from stoker.loader.engine import Engine
from stoker.planning.cache import parse_size

T_co = TypeVar("T_co", covariant=True)


class DataLoader(data.DataLoader[T_co]):
    """Gives the batches that `torch.utils.data.DataLoader` gives, sooner.

    It takes all of torch's arguments, with torch's meaning, and:

    Args:
        optimize: Whether datasets that Stoker knows are read a batch at a time. With `False`,
            the dataset is called exactly as torch calls it. The batches are the same.
        cache: Memory in which to keep decoded images between epochs: bytes, or a size like `"8GB"`.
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
        optimize: bool = True,
        cache: int | str = 0,
    ) -> None:
        if not isinstance(optimize, bool):
            raise TypeError(f"optimize should be True or False, but got optimize={optimize!r}")
        parse_size(cache)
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
        self.optimize = optimize
        self.cache = cache
        self._engine = Engine()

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
        return {**vars(self), "_iterator": None, "_engine": Engine()}

    def _get_iterator(self) -> Any:
        return self._engine.iterate(self)
