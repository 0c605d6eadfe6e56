"""The public loader."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import BaseContext
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data
from typing_extensions import Self

from stoker.checkpoint import save_load
from stoker.delivery.transfer import parse_device
from stoker.diagnostics.explanation import Explanation
from stoker.diagnostics.stats import Stats
from stoker.execution.protocol import RemoteBackend
from stoker.loader import frameworks
from stoker.loader.autotuner import AutoWorkerCount, first_number
from stoker.loader.engine import Engine
from stoker.loader.iterator import Iterator, StaleIterator
from stoker.loader.options import check_executor, whole_number
from stoker.planning.cache import parse_size
from stoker.sampling.orders import draw_seed

T_co = TypeVar("T_co", covariant=True)


class DataLoader(data.DataLoader[T_co]):
    """Gives the batches that `torch.utils.data.DataLoader` gives, sooner.

    It takes all of torch's arguments, with torch's meaning. `num_workers` may also be `"auto"`,
    which tunes it from the running loop, and implies `seed`.

    Args:
        seed: Makes the order and every sample's random draws depend on this number and the epoch
            alone: not on the workers, the batch size or the global generators.
        optimize: Whether datasets that Stoker knows are read a batch at a time. With `False`,
            the dataset is called exactly as torch calls it. The batches are the same.
        cache: Memory in which to keep decoded images between epochs: bytes, or a size like `"8GB"`.
        skip_errors: How many failing samples one epoch may leave out.
        concurrency: How many samples each worker keeps in flight, for data behind a network.
        device: Where the batches' tensors are delivered.
        executor: Where the workers run, if not on this machine: a `RayExecutor`.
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
        num_workers: int | Literal["auto"] = 0,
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
        concurrency: int = 1,
        device: torch.device | str | None = None,
        executor: RemoteBackend | None = None,
    ) -> None:
        if not isinstance(optimize, bool):
            raise TypeError(f"optimize should be True or False, but got optimize={optimize!r}")
        parse_size(cache)
        seed = None if seed is None else whole_number("seed", seed)
        skip_errors = whole_number("skip_errors", skip_errors, 0)
        concurrency = whole_number("concurrency", concurrency, 1)
        if concurrency > 1 and isinstance(dataset, data.IterableDataset):
            raise ValueError(
                "concurrency= needs a dataset with __getitem__: a stream gives one sample after "
                "another. Overlap its reads in __iter__, or use more workers."
            )
        if device is not None:
            parse_device(device)
        if isinstance(num_workers, str) and num_workers != "auto":
            raise ValueError(f"num_workers should be a number or 'auto', not {num_workers!r}")
        is_automatic = isinstance(num_workers, str | AutoWorkerCount)
        if executor is not None:
            check_executor(executor, "auto" if is_automatic else num_workers, parse_size(cache))
        workers = first_number(dataset) if isinstance(num_workers, str) else num_workers
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=workers,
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
        )
        self.in_order = in_order  # torch takes it only since 2.6.
        self.seed = draw_seed(generator) if is_automatic and seed is None else seed
        self.optimize = optimize
        self.cache = cache
        self.skip_errors = skip_errors
        self.concurrency = concurrency
        self.device = device
        self.executor = executor
        tuned = None
        if is_automatic:
            is_drawn = seed in (None, getattr(num_workers, "drawn_seed", None))
            tuned = self.num_workers = AutoWorkerCount.of(workers, self.seed if is_drawn else None)
            self.prefetch_factor = prefetch_factor
        self._engine = Engine(0, tuned)

    def __iter__(self) -> Any:
        iterator: Any = super().__iter__()
        return (
            StaleIterator(iterator)
            if type(iterator) is Iterator and iterator.was_cut_short
            else iterator
        )

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as plain data."""
        return save_load.save(self, self._engine.ledger)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state` at the next batch, as the loader that saved it would have.

        Without `seed=`, this also restores the global generators that the loader uses.

        Raises:
            StateError: If the state is damaged or does not fit. Nothing has been changed then.
        """
        if frameworks.is_lightning(sys._getframe(1).f_globals.get("__name__", "")):
            frameworks.load_for_lightning(self, self._engine, state)
        else:
            self._engine.load(self, state)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` gives, and tell the sampler and the dataset."""
        self._engine.ledger.set_epoch(self, whole_number("epoch", epoch, 0))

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
        if self.executor is not None:
            self.executor._rest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_engine": copy.copy(self._engine)}

    def _get_iterator(self) -> Any:
        return self._engine.iterate(self)
