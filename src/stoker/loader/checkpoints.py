"""`state_dict` and `load_state_dict`."""

from typing import Any

from torch.utils.data import DataLoader

from stoker import _torch
from stoker.diagnostics.errors import StateError
from stoker.fetching import marks
from stoker.fetching.marks import Mark, Marker
from stoker.loader import state_format
from stoker.loader.ledger import Ledger
from stoker.loader.options import option
from stoker.loader.progress import Progress
from stoker.loader.state_format import State
from stoker.randomness.generators import Generators, adapt, global_generators
from stoker.sampling import opening, stock
from stoker.sampling.layout import Layout
from stoker.saving.stateful import ask, is_stateful, spend_loaded_state, tell, tell_after_its_end


def save(loader: DataLoader[Any], ledger: Ledger) -> State:
    layout, seed = Layout(_torch.index_sampler(loader)), option(loader, "seed")
    generators, progress = generators_of(loader, ledger, layout), ledger.progress
    if ledger.loaded is not None:
        current = {} if ledger.is_foreign else {"generators": generators.read()}
        return state_format.seal(ledger.loaded | current)
    body: State = {
        "loader": state_format.describe(loader, layout, seed),
        "epoch": ledger.epochs.upcoming(layout, seeded=seed is not None),
        "generators": generators.read(),
        "sampler": None,
        "told": ledger.told,
        "datasets": _trainers_copy(loader),
        "base_seed": None,
        "marks": [],
        "draws": progress is not None and progress.drew,
        "position": None,
    }
    is_running = progress is not None and not progress.finished
    body |= _position(loader, progress) if progress and is_running else _between(loader, progress)
    for worker, mark in enumerate(body["marks"]):
        if "unsaved" in mark:
            raise StateError(
                f"the dataset's own state_dict failed in worker {worker}: {mark['unsaved']}"
            )
    return state_format.seal(body)


def load(loader: DataLoader[Any], ledger: Ledger, body: State) -> None:
    """Changes nothing until the state is known to fit."""
    layout, seed = Layout(_torch.index_sampler(loader)), option(loader, "seed")
    ours = state_format.describe(loader, layout, seed)
    state_format.check_fit(body, ours, layout)
    saved, position = body["loader"], body["position"]
    is_foreign = (saved["rank"], saved["world_size"]) != (ours["rank"], ours["world_size"])
    if is_foreign:
        if doubt := _doubt(body):
            ledger.warner.warn("rank", _warning(saved["rank"], ours["rank"], doubt))
        body["marks"] = list(map(marks.for_another_rank, body["marks"]))
        body["base_seed"] = position and body["base_seed"]
    is_for_trainer = state_format.is_for_trainer(body)
    if saved["num_workers"] != ours["num_workers"] and not is_for_trainer:
        body["marks"] = _for_any_workers(body["marks"], saved["num_workers"], ours["num_workers"])
    for mark in (body, *body["marks"]):
        marks.check_fits(loader.dataset, mark)
    sampler = stock.split(layout.sampler)[1]
    if body["sampler"] is not None and not is_stateful(sampler):
        raise StateError(f"the state has a sampler's own, and {type(sampler).__name__} takes none")

    ledger.loaded = None
    if body["told"] is not None:
        ledger.announce(loader, body["told"])
    if body["datasets"] and not is_foreign:
        marks.load_datasets(loader.dataset, {"datasets": body["datasets"]})
        spend_loaded_state(loader.dataset)
    ledger.holdings(loader, anew=True)
    generators = generators_of(loader, ledger, layout)
    with global_generators().kept(), generators.kept():
        if body["sampler"] is not None:
            own = body["sampler"]
            (tell_after_its_end if own["spent"] else tell)(sampler, own["state"])
        if is_for_trainer:
            for mark in body["marks"]:
                marks.load_datasets(loader.dataset, mark)
    if seed is not None or layout.epoch is None:
        ledger.epochs.set(layout, position["epoch"] if position else body["epoch"])
    states = body["generators"]
    generators.write({n: s for n, s in states.items() if n == "epoch" or not is_foreign})
    ledger.adopt(body, is_foreign=is_foreign)


def generators_of(loader: DataLoader[Any], ledger: Ledger, layout: Layout) -> Generators:
    """Those of the training process that the loader uses."""
    is_seeded = option(loader, "seed") is not None
    found = opening.generators_of(layout, loader.dataset, seeded=is_seeded)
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
    states: list[Any] = Marker(loader.dataset, None, Generators).take().get("datasets", [])
    return states


def _position(loader: DataLoader[Any], progress: Progress) -> State:
    pending = list(progress.pending.values())
    position = {
        "epoch": progress.epoch,
        "cursor": progress.cursor.save(pending),
        "shared_seed": progress.shared_seed,
        "turn": progress.turn,
        "delivered": progress.delivered,
        "skipped": progress.skipped,
        "in_order": bool(loader.in_order or not loader.num_workers),
    }
    return {
        "position": position,
        "base_seed": progress.base_seed,
        "marks": progress.current_marks(),
    }


def _between(loader: DataLoader[Any], progress: Progress | None) -> State:
    body: State = {}
    if is_stateful(sampler := stock.split(_torch.index_sampler(loader))[1]):
        body["sampler"] = {"state": ask(sampler), "spent": progress is not None}
    if loader.num_workers == 0:
        ended = progress is not None and any(m.get("ended") for m in progress.current_marks())
        body["marks"] = [Marker(loader.dataset, None, Generators).take() | {"ended": ended}]
    elif loader.persistent_workers and progress is not None:
        body["base_seed"] = progress.base_seed
        body["marks"] = list(map(marks.for_next_epoch, progress.marks))
    return body


def _for_any_workers(saved: list[Mark], before: int, now: int) -> list[Mark]:
    """Under `seed=`, marks hold nothing but what the dataset's own `state_dict` answered."""
    answers = [mark for mark in saved if "datasets" in mark]
    if any(mark["datasets"] != answers[0]["datasets"] for mark in answers):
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
    if any("datasets" in mark for mark in body["marks"]) and not (saved["stream"] and position):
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
