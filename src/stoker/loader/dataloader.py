"""The public `DataLoader`."""

import copy
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import BaseContext
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data
from typing_extensions import Self

from stoker.delivery.transfer import parse_device
from stoker.diagnostics.explanation import Explanation
from stoker.diagnostics.stats import Stats
from stoker.execution.protocol import RemoteBackend
from stoker.loader import frameworks
from stoker.loader.autotuner import AutoWorkerCount, initial_count
from stoker.loader.engine import Engine
from stoker.loader.iterator import Iterator, StaleIterator
from stoker.loader.options import check_executor, read_config, whole_number
from stoker.planning.caching.sizes import parse_size
from stoker.sampling.orders import draw_seed

T_co = TypeVar("T_co", covariant=True)


class DataLoader(data.DataLoader[T_co]):
    """Gives the batches that `torch.utils.data.DataLoader` gives, bit for bit, sooner.

    It takes all of torch's arguments, with torch's meaning, and adds those from `seed` on. It can
    also be saved in mid-epoch, and replaces a worker that dies. Each argument is an attribute of
    the same name, which is read when an epoch begins.

    A loader can be pickled or copied at any time. The copy has no workers and an empty cache, and
    begins at the next epoch.

    Args:
        dataset: Where the samples come from: anything with `__getitem__`, or an `IterableDataset`.
        batch_size: How many samples a batch has. With `None`, each sample is given on its own.
        shuffle: Whether each epoch has a new random order.
        sampler: An iterable of indices that decides the order, in place of `shuffle`.
        batch_sampler: An iterable of lists of indices, one list for each batch, in place of
            `batch_size`, `shuffle`, `sampler` and `drop_last`.
        num_workers: How many workers make batches ahead. With 0, each batch is made when it is
            asked for. `"auto"` tunes the number while the loop runs, and implies `seed`.
        collate_fn: Turns a list of samples into a batch. Defaults to `default_collate`.
        pin_memory: Whether to put the batches' tensors into page-locked memory, from which a GPU
            can copy asynchronously.
        drop_last: Whether to leave out a last batch that would be smaller.
        timeout: How many seconds to wait for a worker's batch before raising. 0 waits for ever.
        worker_init_fn: Is called in each new worker with its number, before its first sample.
        multiprocessing_context: How workers are started: `"fork"`, `"spawn"`, `"forkserver"` or a
            context. Defaults to Python's start method.
        generator: The source of the shuffle and of the workers' seeds. Defaults to torch's global
            one.
        prefetch_factor: How many batches each worker is asked for in advance. Defaults to 2.
        persistent_workers: Whether the workers, with their copies of the dataset, stay between
            epochs.
        pin_memory_device: The device to pin memory for. Recent releases of torch ignore it.
        in_order: With `False`, a batch that is ready may overtake a slower one.
        seed: Makes the order and every sample's random draws depend on this number and the epoch
            alone: not on the workers, the batch size or the global generators.
        optimize: Whether datasets that Stoker knows are read a batch at a time. With `False`,
            the dataset is called exactly as torch calls it. The batches are the same.
        cache: Memory in which to keep repeatable work, such as decoded images, between epochs:
            bytes, or a size like `"8GB"`.
        skip_errors: How many failing samples one epoch may leave out.
        concurrency: How many samples each worker keeps in flight, for data behind a network.
        device: The device to which the batches' tensors are delivered.
        executor: Where the workers run, if not on this machine: a `RayExecutor`.

    Raises:
        ValueError: If an argument is out of range, or two cannot go together.
        TypeError: If an argument has the wrong type.

    Example:
        >>> dataset = TensorDataset(torch.arange(5))
        >>> for (numbers,) in DataLoader(dataset, batch_size=2, num_workers=2):
        ...     print(numbers)
        tensor([0, 1])
        tensor([2, 3])
        tensor([4])
    """

    __module__ = "stoker"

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
        workers = initial_count(dataset) if isinstance(num_workers, str) else num_workers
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
        auto_count = None
        if is_automatic:
            is_drawn = seed in (None, getattr(num_workers, "drawn_seed", None))
            auto_count = AutoWorkerCount.of(workers, self.seed if is_drawn else None)
            self.num_workers = auto_count
            self.prefetch_factor = prefetch_factor
        self._engine = Engine(0, auto_count)

    def __iter__(self) -> Any:
        """Begins an epoch, and returns an iterator over its batches.

        The iterator's `next()` raises a sample's own error with a note that names the sample, and
        `WorkerError` if a worker dies and cannot be replaced.
        """
        iterator: object = super().__iter__()
        if type(iterator) is Iterator and iterator.was_cut_short:
            return StaleIterator(iterator)
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last delivered batch, for `load_state_dict`.

        The state includes the generators that the loader uses, and the `state_dict()` of a dataset
        or a sampler that has one.

        Returns:
            A dict of plain data, for `torch.save` and `torch.load(weights_only=True)`.

        Raises:
            StateError: If the dataset's own `state_dict` has failed, or if a signal handler calls
                this while `iter()` or a stateful sampler is running.

        Example:
            >>> loader = DataLoader(range(6), batch_size=2)
            >>> next(iter(loader))
            tensor([0, 1])
            >>> state = loader.state_dict()
            >>> resumed = DataLoader(range(6), batch_size=2)
            >>> resumed.load_state_dict(state)
            >>> list(resumed)
            [tensor([2, 3]), tensor([4, 5])]
        """
        return self._engine.save(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from `state` at the next batch, as the loader that saved it would have.

        Without `seed=`, this also restores the global generators that the loader uses.

        Args:
            state: What `state_dict()` returned, on a loader with the same dataset and options.

        Raises:
            StateError: If the state is damaged or does not fit. Nothing has been changed then.

        Example:
            >>> loader = DataLoader(range(4), batch_size=4, shuffle=True)
            >>> state = loader.state_dict()
            >>> (first,) = loader
            >>> loader.load_state_dict(state)
            >>> torch.equal(next(iter(loader)), first)
            True
        """
        if frameworks.is_called_by_lightning():
            frameworks.load_for_lightning(self, self._engine, state)
        else:
            self._engine.load(self, state)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that the next `iter()` gives. Otherwise epochs count up from 0.

        It calls the `set_epoch` of the sampler and of the dataset, if they have one.

        Args:
            epoch: The epoch's number.

        Raises:
            ValueError: If `epoch` is negative.
            TypeError: If it is not an integer.

        Example:
            >>> loader = DataLoader(range(8), batch_size=8, shuffle=True, seed=1)
            >>> (first,) = loader
            >>> loader.set_epoch(0)
            >>> torch.equal(next(iter(loader)), first)
            True
        """
        self._engine.epochs.set_epoch(read_config(self), whole_number("epoch", epoch, 0))

    def stats(self) -> Stats:
        """Returns the `Stats` of the running epoch, or else of the last one.

        Example:
            >>> loader = DataLoader(range(10), batch_size=4)
            >>> batches = list(loader)
            >>> 0 <= loader.stats().wait_fraction <= 1
            True
        """
        return self._engine.stats()

    def explain(self) -> Explanation:
        """Returns an `Explanation` of how a new epoch's batches would be made.

        It runs none of the dataset's transforms, and draws no random number.

        Example:
            >>> print(DataLoader(TensorDataset(torch.zeros(8, 2)), batch_size=4).explain())
            TensorDataset, 8 samples, batches of 4: fully compiled, in the training process
              TensorDataset.__getitem__   run on a batch at a time
              collate                     fused
        """
        return self._engine.explain(self)

    def close(self) -> None:
        """Stops every worker, and frees pooled memory and the cache. Delivered batches stay valid.

        Open iterators raise a `RuntimeError` from then on. The loader itself can be iterated again.
        A `with` block closes the loader at its end. Ray actors end too, unless another loader has
        workers on them.

        Without `close()`, workers end when their epoch does or their iterator is dropped, and
        persistent ones when the loader is dropped. A worker gets 5 seconds to finish its batch, and
        is then killed.

        Example:
            >>> with DataLoader(range(4), batch_size=4) as loader:
            ...     batches = list(loader)
            >>> batches
            [tensor([0, 1, 2, 3])]
        """
        self._engine.close()
        self._iterator = None
        if self.executor is not None:
            self.executor._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_engine": copy.copy(self._engine)}

    def _get_iterator(self) -> Any:
        return self._engine.iterate(self)
