"""All that the command line and the framework adapters may use of Stoker, beside public names.

It is not public either. It keeps those packages from depending on how the engine is built.
"""

from collections.abc import Callable, Iterator

from stoker import _torch
from stoker._types import AnyLoader, Batch
from stoker.checkpoint import save_load
from stoker.checkpoint.state_format import StateDict, check_version
from stoker.diagnostics.explanation import Explanation
from stoker.diagnostics.stats import StatsAccumulator
from stoker.fetching.call_pool import is_asynchronous, new_call_pool
from stoker.fetching.held_generators import find_held_generators
from stoker.loader.engine import Engine
from stoker.loader.installation import checked_options, engine_of, installed_options, usable_options
from stoker.loader.options import DEFAULTS, own_options, read_config
from stoker.objects.comparison import batch_signature
from stoker.objects.datasets import innermost
from stoker.planning.caching.sizes import parse_size
from stoker.randomness.generators import Generators, GeneratorStates, global_generators
from stoker.randomness.seeds import SeedDomain, derive
from stoker.sampling.cursor_factory import is_one_pass
from stoker.sampling.sampler_info import SamplerInfo
from stoker.transport.segments import has_memfd
from stoker.tuning.resources import cores, free_memory

__all__ = [
    "DEFAULTS",
    "GeneratorStates",
    "Generators",
    "StateDict",
    "batch_signature",
    "cache_bytes",
    "check_version",
    "checked_options",
    "choose_epoch",
    "cores",
    "free_memory",
    "generators_of",
    "global_generators",
    "has_memfd",
    "held_generators",
    "innermost",
    "installed_options",
    "is_asynchronous",
    "is_one_pass",
    "load_state",
    "new_call_pool",
    "next_epoch",
    "on_first_use",
    "order_seed",
    "own_options",
    "parse_size",
    "read_config",
    "reopen",
    "runs_on_stoker",
    "save_state",
    "set_sampler_epoch",
    "usable_options",
]


def runs_on_stoker(loader: object) -> bool:
    """Returns whether `loader` is Stoker's, or another that was iterated under `install`."""
    return engine_of(loader) is not None


def on_first_use(callback: Callable[[Explanation], list[StatsAccumulator]]) -> None:
    """Has each loader pass its plan to `callback`, and add its epochs' totals to the result."""
    Engine.on_first_use = callback


def cache_bytes(explanation: Explanation) -> int:
    """Returns the budget that would hold all of a loader's repeatable work, or 0 if it has none.

    It is an estimate, which is made only when a loader that has a `cache=` is explained.
    """
    return explanation._cache_bytes


def save_state(loader: AnyLoader) -> StateDict:
    """Returns the state of any loader that runs on Stoker."""
    return _engine(loader).save(loader)


def load_state(loader: AnyLoader, state: object) -> None:
    """Loads a state into any loader that runs on Stoker, or raises `StateError`."""
    _engine(loader).load(loader, state)


def reopen(loader: AnyLoader) -> Iterator[Batch]:
    """Returns an iterator over the rest of the loaded epoch, which is empty between epochs.

    Whether or not it is used, the loader's next pass is a new epoch.
    """
    epochs = _engine(loader).epochs
    if epochs.loaded is None or epochs.loaded_position is None:
        return iter(())
    if not epochs.is_from_other_rank:
        generators_of(loader).write(epochs.loaded["generators"])
    iterator = iter(loader)
    epochs.loaded = None
    return iterator


def choose_epoch(loader: AnyLoader, epoch: int) -> None:
    """Does what `set_epoch` does, but leaves it to the framework to tell the dataset."""
    _engine(loader).epochs.counter.set(_sampler_info(loader), epoch)


def next_epoch(loader: AnyLoader) -> int:
    """Returns the number that the loader has counted for its next epoch."""
    return _engine(loader).epochs.counter.count


def set_sampler_epoch(loader: AnyLoader, epoch: int) -> None:
    """Calls `set_epoch` on the sampler of any loader, and on the samplers that it wraps."""
    _sampler_info(loader).set_epoch(epoch)


def order_seed(seed: int, epoch: int) -> int:
    """Returns the seed of an epoch's order under `seed=`."""
    return derive(seed, epoch, SeedDomain.ORDER)


def generators_of(loader: AnyLoader) -> Generators:
    """Returns the generators of the main process that the loader's state includes."""
    config = read_config(loader)
    return save_load.generators_of(config, _engine(loader).epochs, _sampler_info(loader))


def held_generators(loader: AnyLoader) -> Generators:
    """Returns the generators that the dataset and the `collate_fn` of any loader hold."""
    return find_held_generators(loader.dataset, loader.collate_fn, None)


def _sampler_info(loader: AnyLoader) -> SamplerInfo:
    return SamplerInfo(_torch.index_sampler(loader))


def _engine(loader: AnyLoader) -> Engine:
    engine = engine_of(loader)
    assert engine is not None
    return engine
