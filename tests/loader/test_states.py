"""What a state is, which loaders refuse it, and what another rank makes of it."""

import copy
import itertools
import pickle

import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Computed, assert_same, generator_states, seed_everything
from tests.resuming import Counting, Noisy, Rewinding, SkippingOnce, as_stream, on_rank, stored


def midway(loader, count=2):
    batches = iter(loader)
    seen = list(itertools.islice(batches, count))
    return seen, stored(loader.state_dict()), batches


def test_its_size_does_not_grow_with_the_dataset():
    def size(length, **options):
        loader = stoker.DataLoader(range(length), 8, shuffle=True, **options)
        return len(pickle.dumps(midway(loader)[1]))

    assert size(10**6, num_workers=2) - size(100, num_workers=2) < 50
    assert size(10**12, seed=0) < 1000


def test_it_is_the_users_own_and_may_gain_keys():
    loader = stoker.DataLoader(Noisy(), 2, shuffle=True, num_workers=1)
    _, state, batches = midway(loader)
    loader.state_dict()["state"][1]["marks"][0].clear()
    assert loader.state_dict() == state
    rest, untouched = list(batches), copy.deepcopy(state)
    loader.load_state_dict(state | {"_iterator_finished": False})
    assert_same(list(loader), rest)
    assert state == untouched


def damages(value, path=()):
    """Each way to drop or change one part."""
    if isinstance(value, dict | list | tuple) and value:
        for key in value if isinstance(value, dict) else range(len(value)):
            for damaged in damages(value[key], (*path, key)):
                copied = dict(value) if isinstance(value, dict) else list(value)
                copied[key] = damaged
                yield copied
            if isinstance(value, dict):
                yield {name: member for name, member in value.items() if name != key}
    elif isinstance(value, bytes):
        yield value[:-1] + bytes([value[-1] ^ 1])
    else:
        yield value + 1 if isinstance(value, int) else "other"


def test_any_damage_is_refused_and_leaves_the_loader_untouched():
    def make():
        seed_everything(0)
        return stoker.DataLoader(Noisy(), 2, shuffle=True)

    _, state, _ = midway(make(), 3)
    _, _, expected = midway(make(), 1)
    expected = list(expected)
    _, _, batches = midway(loader := make(), 1)
    faults = [None, [], {}, {"_num_yielded": 3}, *damages(state)]
    assert len(faults) > 60
    for fault in faults:
        with pytest.raises(stoker.StateError, match=r"damaged|not a state|newer"):
            loader.load_state_dict(fault)
    assert_same(list(batches), expected)


@pytest.mark.parametrize(
    ("saved", "changed", "text"),
    [
        ({}, {"dataset": range(11)}, "length: 10, and this loader has 11"),
        ({}, {"num_workers": 1}, "num_workers: 0, and this loader has 1. Without seed="),
        ({}, {"batch_size": 3}, "batch_size: 2, and this loader has 3"),
        ({}, {"shuffle": True}, "SequentialSampler, and this loader has RandomSampler"),
        ({}, {"generator": torch.Generator()}, "generator: False"),
        ({"seed": 1}, {"seed": 2}, "seed: 1, and this loader has 2"),
        ({"seed": 1}, {"seed": None}, "seed: 1, and this loader has None"),
        ({"seed": 1, "dataset": as_stream(Rewinding)}, {"num_workers": 2}, "splits itself"),
        (
            {"sampler": data.DistributedSampler(range(10), 2, 0)},
            {"sampler": data.DistributedSampler(range(10), 3, 0)},
            "world size: 2, and this loader has 3. With seed=",
        ),
        ({"seed": 1, "dataset": Counting(), "num_workers": 2}, {"num_workers": 1}, "differs"),
    ],
)
def test_another_kind_of_loader_names_the_difference(saved, changed, text):
    saved = {"dataset": range(10), "batch_size": 2} | saved
    _, state, _ = midway(stoker.DataLoader(**saved), 3)
    loader = stoker.DataLoader(**saved | changed)
    before = loader.state_dict(), generator_states(loader)
    with pytest.raises(stoker.StateError, match=text):
        loader.load_state_dict(state)
    assert (loader.state_dict(), generator_states(loader)) == before


def test_a_newer_format_says_to_upgrade():
    loader = stoker.DataLoader(range(4))
    with pytest.raises(stoker.StateError, match=r"format version 3, which is newer.*Upgrade"):
        loader.load_state_dict(loader.state_dict() | {"format_version": 3})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("draws", [False, True])
def test_another_ranks_state_gives_the_position_and_no_generator(workers, draws, recwarn):
    dataset = Noisy(20) if draws else Computed(20, lambda index: (index,))
    first, second = (on_rank(rank, 2, dataset, num_workers=workers) for rank in (0, 1))
    first.set_epoch(3), second.set_epoch(3)
    _, state, _ = midway(first)
    expected = [batch[0] for batch in second][2:]
    seed_everything(5)
    loader = on_rank(1, 2, dataset, num_workers=workers)
    before = generator_states(loader)
    loader.load_state_dict(state)
    batches = iter(loader)
    assert generator_states(loader) == before
    assert_same([batch[0] for batch in batches], expected)
    warned = [str(w.message) for w in recwarn if w.category is stoker.DataWarning]
    assert ["Rank 1 was given the state of rank 0" in text for text in warned] == [True] * draws


def test_another_rank_replays_its_own_stateful_sampler():
    def make(rank):
        sampler = SkippingOnce(lambda: range(rank, 20, 2))
        sampler.rank, sampler.num_replicas, sampler.set_epoch = rank, 2, lambda epoch: None
        return stoker.DataLoader(torch.arange(20), 2, sampler=sampler, num_workers=2, seed=0)

    list(first := make(0))
    (loader := make(1)).load_state_dict(midway(first)[1])
    assert torch.cat(list(loader)).tolist() == list(range(9, 20, 2))


def by_index(loaders):
    return [
        (int(i), x.tolist()) for loader in loaders for b in loader for i, x in zip(*b, strict=True)
    ]


@pytest.mark.parametrize("pad", [True, False])
@pytest.mark.parametrize("ranks", [1, 2, 4, 6])
def test_with_a_seed_any_ranks_go_on_from_any_ranks_state(ranks, pad):
    dataset = Noisy(37)

    def make(rank, ranks, batch_size=3):
        return on_rank(rank, ranks, dataset, batch_size, pad, seed=1)

    alone = make(0, 1)
    whole, following = by_index([alone]), by_index([alone])
    for steps, source in itertools.product(range(5), (0, 3)):
        if not pad and (steps, source) == (4, 3):
            continue  # That rank has three batches.
        _, state, _ = midway(make(source, 4), steps)
        loaders = [make(rank, ranks, 2) for rank in range(ranks)]
        for loader in loaders:
            loader.load_state_dict(state)
        rest, left = by_index(loaders), whole[12 * steps :]
        assert all(sample in rest for sample in left)
        assert len(rest) == len(left) + (-len(left) % ranks if pad else 0)
        later = by_index(loaders)
        assert all(sample in later for sample in following)


def test_a_second_change_of_ranks_in_one_epoch():
    dataset = Noisy(40)
    _, state, _ = midway(on_rank(1, 4, dataset, seed=1), 1)
    (middle := on_rank(2, 3, dataset, seed=1)).load_state_dict(state)
    (last := on_rank(0, 1, dataset, seed=1)).load_state_dict(midway(middle, 2)[1])
    assert by_index([last]) == by_index([on_rank(0, 1, dataset, seed=1)])[8 + 12 :]


def load_as_lightning_does(loader, state):
    exec("loader.load_state_dict(state)", {"__name__": "lightning.pytorch"} | locals())


def test_lightning_neither_loses_an_epoch_nor_fails_to_resume():
    def make(**options):
        return stoker.DataLoader(range(6), 2, True, **options)

    _, state, _ = midway(first := make(seed=0), 3)
    load_as_lightning_does(resumed := make(seed=0), state)
    assert_same(list(resumed), list(first))
    with pytest.warns(stoker.DataWarning, match="not used, so the epoch begins anew.*seed: 0"):
        load_as_lightning_does(other := make(), state)
    assert len(list(other)) == 3
