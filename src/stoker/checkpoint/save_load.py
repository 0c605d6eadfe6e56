"""The work behind `DataLoader.state_dict` and `load_state_dict`."""

from stoker._types import PlainData
from stoker.checkpoint import state_format
from stoker.checkpoint.epoch_manager import EpochManager
from stoker.checkpoint.progress import EpochProgress
from stoker.checkpoint.state_format import Position, StateBody, StateDict
from stoker.config import LoaderConfig
from stoker.diagnostics.data_warnings import WarnOnce
from stoker.diagnostics.errors import StateError
from stoker.fetching import worker_state
from stoker.fetching.worker_state import WorkerState
from stoker.objects.datasets import types_within
from stoker.objects.serialization import is_same
from stoker.objects.stateful import (
    clear_loaded_state,
    get_state,
    is_stateful,
    needs_arguments,
    set_exhausted_state,
    set_state,
)
from stoker.randomness.generators import Generators, adapt, global_generators
from stoker.sampling import builtin, cursor_factory
from stoker.sampling.sampler_info import SamplerInfo


def save(config: LoaderConfig, manager: EpochManager) -> StateDict:
    """Returns the loader's state after the last delivered batch."""
    sampler_info = SamplerInfo(config.index_sampler)
    generators = generators_of(config, manager, sampler_info)
    key = state_format.key_for(config, sampler_info)
    if manager.loaded is not None:  # Nothing has been delivered since it was loaded.
        body = manager.loaded.copy()
        if not (manager.is_from_other_rank or manager.is_starting):
            body["generators"] = manager.unrestored | generators.read()
        return state_format.encode(body, key)
    if manager.is_starting:
        raise StateError(
            "state_dict() was called while iter() was beginning an epoch. In a signal handler, set "
            "a flag, and save from the training loop."
        )

    progress = manager.open_iterators.to_save(manager.progress)
    running = None if progress is None or progress.finished else progress
    states = manager.unrestored | generators.read()
    description = state_format.describe(config, sampler_info)
    description["selection"] = manager.selection(config.dataset, anew=running is None)
    body = StateBody(
        loader=description,
        epoch=manager.counter.upcoming(sampler_info, seeded=config.seed is not None),
        generators=states if running is None else running.rewound(states),
        sampler=None,
        told=manager.announced_epoch,
        datasets=_states_for_new_workers(config),
        base_seed=None,
        marks=[],
        draws=progress is not None and progress.has_drawn,
        position=None,
    )
    if running is None:
        _add_between_epochs(body, config, progress)
    else:
        _add_position(body, config, running)
    for worker, state in enumerate(body["marks"]):
        if "unsaved" in state:
            raise StateError(
                f"the dataset's own state_dict failed in worker {worker}: {state['unsaved']}"
            )
    body["marks"] = list(map(worker_state.for_saving, body["marks"]))
    _warn_of_omissions(config, manager.warner, progress)
    return state_format.encode(body, key)


def load(config: LoaderConfig, manager: EpochManager, body: StateBody) -> None:
    """Makes the loader go on from a state. Nothing changes until the state is known to fit."""
    sampler_info = SamplerInfo(config.index_sampler)
    ours = state_format.describe(config, sampler_info)
    state_format.check_fit(body, ours, sampler_info)
    saved = body["loader"]
    position = body["position"]
    is_from_other_rank = (saved["rank"], saved["world_size"]) != (ours["rank"], ours["world_size"])
    if is_from_other_rank:
        _adapt_to_this_rank(body, ours["rank"], manager.warner)
    is_of_main_process = state_format.is_of_main_process(body)
    if saved["num_workers"] != ours["num_workers"] and not is_of_main_process:
        body["marks"] = _for_any_workers(body["marks"], saved["num_workers"], ours["num_workers"])
    main_copy: WorkerState = {"datasets": body["datasets"]}
    for state in (main_copy, *body["marks"]):
        worker_state.check_fits(config.dataset, state)
    sampler = builtin.split(sampler_info.sampler).sampler
    if body["sampler"] is not None and not is_stateful(sampler):
        raise StateError(f"the state has a sampler's own, and {type(sampler).__name__} takes none")

    manager.loaded = None
    if body["told"] is not None:
        manager.announce(config, body["told"])
    if body["datasets"] and not is_from_other_rank:
        worker_state.load_datasets(config.dataset, main_copy)
        clear_loaded_state(config.dataset)
    generators = generators_of(config, manager, sampler_info)
    with global_generators().preserved(), generators.preserved():
        if (own := body["sampler"]) is not None:
            (set_exhausted_state if own["spent"] else set_state)(sampler, own["state"])
        if is_of_main_process:
            for state in body["marks"]:
                worker_state.load_datasets(config.dataset, state)
    if config.seed is not None or sampler_info.epoch is None:
        manager.counter.set(sampler_info, position["epoch"] if position else body["epoch"])
    states = body["generators"]
    generators.write({n: s for n, s in states.items() if n == "epoch" or not is_from_other_rank})
    manager.load(body, is_from_other_rank=is_from_other_rank)
    selection = None if position else state_format.saved_selection(body, sampler_info)
    if selection is not None and selection != manager.selection(config.dataset, anew=True):
        manager.warner.warn("changed-split", f"The state was {state_format.OTHER_SPLIT}")


def generators_of(
    config: LoaderConfig, manager: EpochManager, sampler_info: SamplerInfo
) -> Generators:
    """Returns the generators of the main process that the loader uses."""
    is_seeded = config.seed is not None
    found = cursor_factory.generators_of(sampler_info, config.dataset, seeded=is_seeded)
    if not is_seeded:
        found |= manager.held_generators(config)
        if config.generator is not None:
            found["generator"] = adapt(config.generator)
        for name, generator in global_generators().items():
            if config.num_workers == 0 or (name == "torch" and config.generator is None):
                found[name] = generator
    return found


def _states_for_new_workers(config: LoaderConfig) -> list[PlainData]:
    """Returns the own states of the main process's datasets, which new workers copy."""
    return worker_state.of_dataset(config.dataset).get("datasets", []) if config.num_workers else []


def _add_position(body: StateBody, config: LoaderConfig, progress: EpochProgress) -> None:
    body["position"] = Position(
        epoch=progress.epoch,
        cursor=progress.save_cursor(),
        shared_seed=progress.config.shared_seed,
        turn=progress.next_worker,
        delivered=progress.delivered,
        skipped=progress.skipped,
        in_order=config.in_order or not config.num_workers,
    )
    body["base_seed"] = progress.config.base_seed
    if config.num_workers or config.is_stream:
        body["marks"] = progress.current_states()
    else:
        body["marks"] = [worker_state.of_dataset(config.dataset)]


def _add_between_epochs(body: StateBody, config: LoaderConfig, last: EpochProgress | None) -> None:
    if is_stateful(sampler := builtin.split(config.index_sampler).sampler):
        body["sampler"] = {"state": get_state(sampler), "spent": last is not None}
    if config.num_workers == 0:
        ended = last is not None and any(state.get("ended") for state in last.delivered_states)
        body["marks"] = [{**worker_state.of_dataset(config.dataset), "ended": ended}]
    elif config.persistent_workers and last is not None:
        body["base_seed"] = last.config.base_seed
        body["marks"] = list(map(worker_state.for_next_epoch, last.delivered_states))


def _warn_of_omissions(
    config: LoaderConfig, warner: WarnOnce, progress: EpochProgress | None
) -> None:
    """Says what a state that is being saved leaves out."""
    if progress is not None and progress.before_batch is not None and progress.irreversible:
        warner.warn(
            "saved-inside-batch",
            f"state_dict() was called while a batch was being made, and {progress.irreversible} "
            "could not be put back to before it, so a resumed run may differ from an unbroken one. "
            "In a signal handler, set a flag, and save from the training loop.",
        )
    if not config.is_stream:
        for kind in filter(needs_arguments, types_within(config.dataset)):
            warner.warn(
                "state-dict-arguments",
                f"{kind.__name__}.state_dict needs arguments, so the dataset's own state is not "
                "saved. Give them defaults, or save that state yourself.",
            )


def _for_any_workers(saved: list[WorkerState], before: int, now: int) -> list[WorkerState]:
    """Returns worker states for another number of workers, which only `seed=` allows.

    They then hold nothing but the dataset's own state, which has to be the same in all.
    """
    states: list[WorkerState] = [
        {"datasets": state["datasets"]} if state.get("constant") else state
        for state in saved
        if "datasets" in state or state.get("steps")
    ]
    if len(states) > 1 and any(
        state.get("steps") or not is_same(state["datasets"], states[0].get("datasets"))
        for state in states
    ):
        raise StateError(
            f"the state was saved with num_workers: {before}, and this loader has {now}. "
            "The dataset's own state_dict differs between the workers, so it cannot be dealt anew."
        )
    return states[:1] * max(now, 1)


def _adapt_to_this_rank(body: StateBody, rank: int, warner: WarnOnce) -> None:
    """Drops what describes the data of the rank that saved a state, and warns if that matters."""
    if reason := _why_inexact_on_other_rank(body):
        warner.warn(
            "other-rank",
            f"Rank {rank} was given the state of rank {body['loader']['rank']}. It resumes at the "
            f"same position with its own generators, but {reason}. Save and load a state on each "
            "rank, or pass seed=0 (or any number) to stoker.DataLoader.",
        )
    body["marks"] = list(map(worker_state.for_another_rank, body["marks"]))
    if body["position"] is None:
        body["base_seed"] = None


def _why_inexact_on_other_rank(body: StateBody) -> str | None:
    saved = body["loader"]
    position = body["position"]
    if position is not None and not position["in_order"]:
        return "with in_order=False each rank had its own gaps, so samples may repeat or be missed"
    if any(map(worker_state.has_own_state, body["marks"])) and not (saved["stream"] and position):
        return "the dataset's own state is that rank's, and is not loaded"
    if saved["seed"] is not None:
        return None
    fixed_orders = "DistributedSampler(", "ShardSampler(", "SequentialSampler", "none"
    if not saved["sampler"].startswith(fixed_orders):
        return "an order or augmentations that are random will differ from an unbroken run's"
    is_unseen = position is not None and position["delivered"] == 0
    if body["draws"] or is_unseen:
        return "random augmentations will differ from an unbroken run's"
    return None
