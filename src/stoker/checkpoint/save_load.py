"""`state_dict` and `load_state_dict`."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker import _torch
from stoker.checkpoint import state_format
from stoker.checkpoint.epoch_manager import EpochManager
from stoker.checkpoint.progress import EpochProgress
from stoker.checkpoint.state_format import State
from stoker.diagnostics.errors import StateError
from stoker.fetching import worker_state
from stoker.fetching.worker_state import WorkerState
from stoker.loader.options import option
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


def save(loader: DataLoader[Any], ledger: EpochManager) -> State:
    sampler_info, seed = SamplerInfo(_torch.index_sampler(loader)), option(loader, "seed")
    generators = generators_of(loader, ledger, sampler_info)
    key = state_format.key_for(loader, sampler_info, seed)
    if ledger.loaded is not None:
        is_current = not (ledger.is_foreign or ledger.is_starting)
        current = {"generators": ledger.unrestored | generators.read()} if is_current else {}
        return state_format.encode(ledger.loaded | current, key)
    if ledger.is_starting:
        raise StateError(
            "state_dict() was called while iter() was beginning an epoch. In a signal handler, set "
            "a flag, and save from the training loop."
        )
    progress = ledger.open_iterators.to_save(ledger.progress)
    is_running = progress is not None and not progress.finished
    states = ledger.unrestored | generators.read()
    if progress is not None and is_running:
        states = progress.rewound(states)
    selection = ledger.selection(loader.dataset, anew=not is_running)
    body: State = {
        "loader": state_format.describe(loader, sampler_info, seed) | {"selection": selection},
        "epoch": ledger.epochs.upcoming(sampler_info, seeded=seed is not None),
        "generators": states,
        "sampler": None,
        "told": ledger.told,
        "datasets": _trainers_copy(loader),
        "base_seed": None,
        "marks": [],
        "draws": progress is not None and progress.drew,
        "position": None,
    }
    body |= _position(loader, progress) if progress and is_running else _between(loader, progress)
    for worker, mark in enumerate(body["marks"]):
        if "unsaved" in mark:
            raise StateError(
                f"the dataset's own state_dict failed in worker {worker}: {mark['unsaved']}"
            )
    body["marks"] = list(map(worker_state.for_saving, body["marks"]))
    _warn_of_gaps(loader, ledger, progress)
    return state_format.encode(body, key)


def load(loader: DataLoader[Any], ledger: EpochManager, body: State) -> None:
    """Changes nothing until the state is known to fit."""
    sampler_info, seed = SamplerInfo(_torch.index_sampler(loader)), option(loader, "seed")
    ours = state_format.describe(loader, sampler_info, seed)
    state_format.check_fit(body, ours, sampler_info)
    saved, position = body["loader"], body["position"]
    is_foreign = (saved["rank"], saved["world_size"]) != (ours["rank"], ours["world_size"])
    if is_foreign:
        if doubt := _doubt(body):
            ledger.warner.warn("rank", _warning(saved["rank"], ours["rank"], doubt))
        body["marks"] = list(map(worker_state.for_another_rank, body["marks"]))
        body["base_seed"] = position and body["base_seed"]
    is_for_trainer = state_format.is_for_trainer(body)
    if saved["num_workers"] != ours["num_workers"] and not is_for_trainer:
        body["marks"] = _for_any_workers(body["marks"], saved["num_workers"], ours["num_workers"])
    for mark in (body, *body["marks"]):
        worker_state.check_fits(loader.dataset, mark)
    sampler = builtin.split(sampler_info.sampler)[1]
    if body["sampler"] is not None and not is_stateful(sampler):
        raise StateError(f"the state has a sampler's own, and {type(sampler).__name__} takes none")

    ledger.loaded = None
    if body["told"] is not None:
        ledger.announce(loader, body["told"])
    if body["datasets"] and not is_foreign:
        worker_state.load_datasets(loader.dataset, {"datasets": body["datasets"]})
        clear_loaded_state(loader.dataset)
    generators = generators_of(loader, ledger, sampler_info)
    with global_generators().preserved(), generators.preserved():
        if body["sampler"] is not None:
            own = body["sampler"]
            (set_exhausted_state if own["spent"] else set_state)(sampler, own["state"])
        if is_for_trainer:
            for mark in body["marks"]:
                worker_state.load_datasets(loader.dataset, mark)
    if seed is not None or sampler_info.epoch is None:
        ledger.epochs.set(sampler_info, position["epoch"] if position else body["epoch"])
    states = body["generators"]
    generators.write({n: s for n, s in states.items() if n == "epoch" or not is_foreign})
    ledger.adopt(body, is_foreign=is_foreign)
    selection = None if position else state_format.saved_selection(body, sampler_info)
    if selection is not None and selection != ledger.selection(loader.dataset, anew=True):
        ledger.warner.warn("selection", f"The state was {state_format.OTHER_SPLIT}")


def generators_of(
    loader: DataLoader[Any], ledger: EpochManager, sampler_info: SamplerInfo
) -> Generators:
    """Those of the training process that the loader uses."""
    is_seeded = option(loader, "seed") is not None
    found = cursor_factory.generators_of(sampler_info, loader.dataset, seeded=is_seeded)
    if not is_seeded:
        found |= ledger.holdings(loader)
        if loader.generator is not None:
            found["generator"] = adapt(loader.generator)
        for name, generator in global_generators().items():
            if loader.num_workers == 0 or (name == "torch" and loader.generator is None):
                found[name] = generator
    return found


def _trainers_copy(loader: DataLoader[Any]) -> list[Any]:
    """The state of the dataset that new workers begin with, if it has one outside a worker."""
    if not loader.num_workers:
        return []
    states: list[Any] = worker_state.of_dataset(loader.dataset).get("datasets", [])
    return states


def _position(loader: DataLoader[Any], progress: EpochProgress) -> State:
    position = {
        "epoch": progress.epoch,
        "cursor": progress.save_cursor(),
        "shared_seed": progress.shared_seed,
        "turn": progress.turn,
        "delivered": progress.delivered,
        "skipped": progress.skipped,
        "in_order": _torch.is_in_order(loader) or not loader.num_workers,
    }
    is_in_this_process = not loader.num_workers and not isinstance(loader.dataset, IterableDataset)
    return {
        "position": position,
        "base_seed": progress.base_seed,
        "marks": [worker_state.of_dataset(loader.dataset)]
        if is_in_this_process
        else progress.current_marks(),
    }


def _warn_of_gaps(
    loader: DataLoader[Any], ledger: EpochManager, progress: EpochProgress | None
) -> None:
    """Say what a state that is being saved leaves out."""
    if progress is not None and progress.before_batch is not None and progress.irreversible:
        ledger.warner.warn(
            "inside a batch",
            f"state_dict() was called while a batch was being made, and {progress.irreversible} "
            "could not be put back to before it, so a resumed run may differ from an unbroken one. "
            "In a signal handler, set a flag, and save from the training loop.",
        )
    if not isinstance(loader.dataset, IterableDataset):
        for kind in filter(needs_arguments, types_within(loader.dataset)):
            ledger.warner.warn(
                "arguments",
                f"{kind.__name__}.state_dict needs arguments, so the dataset's own state is not "
                "saved. Give them defaults, or save that state yourself.",
            )


def _between(loader: DataLoader[Any], progress: EpochProgress | None) -> State:
    body: State = {}
    if is_stateful(sampler := builtin.split(_torch.index_sampler(loader))[1]):
        body["sampler"] = {"state": get_state(sampler), "spent": progress is not None}
    if loader.num_workers == 0:
        ended = progress is not None and any(m.get("ended") for m in progress.marks)
        body["marks"] = [worker_state.of_dataset(loader.dataset) | {"ended": ended}]
    elif loader.persistent_workers and progress is not None:
        body["base_seed"] = progress.base_seed
        body["marks"] = list(map(worker_state.for_next_epoch, progress.marks))
    return body


def _for_any_workers(saved: list[WorkerState], before: int, now: int) -> list[WorkerState]:
    """Under `seed=`, marks hold nothing but the dataset's own state, and the steps since."""
    answers = [
        {"datasets": mark["datasets"]} if mark.get("constant") else mark
        for mark in saved
        if "datasets" in mark or mark.get("steps")
    ]
    if len(answers) > 1 and any(
        mark.get("steps") or not is_same(mark["datasets"], answers[0].get("datasets"))
        for mark in answers
    ):
        raise StateError(
            f"the state was saved with num_workers: {before}, and this loader has {now}. "
            "The dataset's own state_dict differs between the workers, so it cannot be dealt anew."
        )
    return answers[:1] * max(now, 1)


def _doubt(body: State) -> str | None:
    """Why another rank cannot go on exactly from this state."""
    saved, position = body["loader"], body["position"]
    if position is not None and not position["in_order"]:
        return "with in_order=False each rank had its own gaps, so samples may repeat or be missed"
    if any(map(worker_state.has_own_state, body["marks"])) and not (saved["stream"] and position):
        return "the dataset's own state is that rank's, and is not loaded"
    if saved["seed"] is not None:
        return None
    if not saved["sampler"].startswith(("DistributedSampler(", "SequentialSampler", "none")):
        return "an order or augmentations that are random will differ from an unbroken run's"
    is_unseen = position is not None and position["delivered"] == 0
    if body["draws"] or is_unseen:
        return "random augmentations will differ from an unbroken run's"
    return None


def _warning(theirs: int, ours: int, doubt: str) -> str:
    return (
        f"Rank {ours} was given the state of rank {theirs}. It resumes at the same position with "
        f"its own generators, but {doubt}. Save and load a state on each rank, or pass seed=."
    )
