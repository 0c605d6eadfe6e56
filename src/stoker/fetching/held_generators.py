"""Finding the generators that a loader's dataset and `collate_fn` can draw from."""

from stoker._types import UserDataset
from stoker.fetching.collation import Collate, is_default
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import global_generators


def find_held_generators(
    dataset: UserDataset, collate_fn: Collate, known: DiscoveredGenerators | None
) -> DiscoveredGenerators:
    """Returns the generators that the two hold. `known`, an earlier result, is updated in place."""
    users_collate_fn = None if is_default(collate_fn) else collate_fn
    if known is None or known.roots["dataset"] is not dataset:
        return DiscoveredGenerators(dataset=dataset, collate_fn=users_collate_fn)
    known.roots = {"dataset": dataset, "collate_fn": users_collate_fn}
    known.refresh()
    return known


def with_globals(held: DiscoveredGenerators) -> DiscoveredGenerators:
    """Returns a copy of `held` that has the global generators too."""
    found = held.clone()
    found |= global_generators()
    return found
