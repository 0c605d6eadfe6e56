"""`LoaderResources`: what all of one loader's epochs and iterators share."""

import math
import os

import torch

from stoker.checkpoint.epoch_manager import EpochManager
from stoker.config import LoaderConfig
from stoker.delivery.pinning import PinTransfer, pinning_device
from stoker.delivery.transfer import ConvertingTransfer, Transfer, resolved, transfer_to
from stoker.diagnostics.stats import StatsAccumulator
from stoker.fetching.call_pool import CallPool, new_call_pool
from stoker.fetching.config import FetchSpec
from stoker.forking.hooks import register_fork_reset
from stoker.planning.caching.cache import Cache, Inventory
from stoker.planning.caching.sizes import parse_size
from stoker.planning.caching.store import Store
from stoker.planning.planner import Planner
from stoker.runtime.data_checks import DataChecks
from stoker.runtime.execution_plan import ExecutionPlan, plan_execution
from stoker.runtime.explain import NOTHING_TO_CACHE
from stoker.transport.pool import Pool
from stoker.transport.receiver import SpareSegments

# If an epoch of this many samples has found next to nothing to store, later ones do not look.
_SAMPLES_TO_JUDGE = 1024


class LoaderResources:
    """One loader's memory pools, planner, checks and long-lived threads."""

    def __init__(self, epochs: EpochManager) -> None:
        self.epochs = epochs
        self.warner = epochs.warner
        self.checks = DataChecks(self.warner)
        self.planner = Planner()
        self.pool = Pool()
        self.spare_segments = SpareSegments()
        self._cache: Cache | None = None
        self._is_cache_unused = False
        self._last_stats = StatsAccumulator()
        self._call_pool: CallPool | None = None
        self._transfer: Transfer | None = None
        #: The device and the process for which `_transfer` was made.
        self._transfer_key: tuple[torch.device, int] | None = None

    def plan(self, config: LoaderConfig) -> ExecutionPlan:
        """Returns how an epoch would run."""
        if not (budget := parse_size(config.cache)) or not Store.supported or self._is_cache_unused:
            self._cache = None
        else:
            spec = FetchSpec(config.dataset, config.collate_fn, config.batched, config.drop_last)
            if self._cache is None or self._cache.budget != budget:
                self._cache = None  # A new one may have to take over its name.
                self._cache = Cache(budget, spec)
            self._cache.begin_epoch(Inventory(spec))
        return plan_execution(config, self.planner, self._cache)

    def plan_epoch(self, config: LoaderConfig) -> ExecutionPlan:
        """Returns how an epoch is to run, and warns of options that it cannot use."""
        cache = self._cache
        if cache is not None and not cache.declared:
            last = self._last_stats
            is_rare = 20 * (last.cache_hits + last.cache_misses) < last.samples
            enough = min(cache.samples or math.inf, _SAMPLES_TO_JUDGE)
            self._is_cache_unused = is_rare and last.samples >= enough
        if self.epochs.progress is not None:
            self._last_stats = self.epochs.progress.stats
        execution = self.plan(config)
        if parse_size(config.cache) and not execution.uses_cache:
            cure = "Declare any with @stoker.cached, or see explain()."
            message = f"cache= is unused, as {NOTHING_TO_CACHE}. {cure}"
            self.warner.warn("cache-unused", message)
        if not execution.concurrency and config.concurrency > 1:
            self.warner.warn(
                "concurrency-unused",
                "concurrency= is unused, as the dataset's __getitems__ reads whole batches. "
                "Leave it out, or overlap the reads in there.",
            )
        return execution

    def transfer_for(self, execution: ExecutionPlan) -> Transfer | None:
        """Returns what takes an epoch's batches to the training loop, if anything has to."""
        transfer = self._requested_transfer(execution.config)
        if execution.fetch_spec.sends_bytes and execution.compiled is not None:
            return ConvertingTransfer(transfer, self.pool)
        return transfer

    def _requested_transfer(self, config: LoaderConfig) -> Transfer | None:
        """Returns the transfer that `device=` or `pin_memory=` asks for, if any."""
        if config.device is None:
            pin_device = pinning_device(config.pin_memory, config.pin_memory_device)
            return None if pin_device is None else PinTransfer(pin_device)
        device = resolved(config.device)
        # torch's allocator keeps memory apart for each stream, so one serves for all epochs.
        if self._transfer_key != (key := (device, os.getpid())):
            self._transfer = transfer_to(device)
            self._transfer_key = key
        return self._transfer

    def call_pool_for(self, execution: ExecutionPlan) -> CallPool:
        """Returns the same pool in each epoch, as a dataset's connections belong to its threads."""
        if self._call_pool is None or self._call_pool.width != execution.concurrency:
            self._call_pool = new_call_pool(execution.config.dataset, execution.concurrency)
            register_fork_reset(self)
        return self._call_pool

    def reset_after_fork(self) -> None:
        self._call_pool = None

    def free(self) -> None:
        """Frees the pooled memory, the cache and the threads. A later epoch makes new ones."""
        if self._call_pool is not None:
            self._call_pool.close()
        self._call_pool = None
        self._transfer_key = None
        self._transfer = None
        self._cache = None
        self._is_cache_unused = False
        self.pool.clear()
        self.spare_segments.clear()
        self.planner = Planner()
        self.pool = Pool()
        self.spare_segments = SpareSegments()
