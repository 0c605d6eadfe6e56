"""A state that does not fit is refused, and one that is saved at an odd moment is right."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils import data

import stoker
from tests.helpers import assert_same, seed_everything
from tests.loader.test_formats import HERE, saved_loaders, two_epochs
from tests.loader.test_states import midway
from tests.resuming import Counting, Noisy, Rewinding, as_stream, stored

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
OPTIONS = pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"seed": 0}], ids=str)


def weighted(weights, replacement=False, **options):
    sampler = data.WeightedRandomSampler(weights, 12, replacement)
    return stoker.DataLoader(torch.arange(12), 2, sampler=sampler, **options)


@OPTIONS
@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("changed", ["in the new loader", "in mid-epoch"])
def test_other_weights_than_the_order_was_drawn_from(changed, replacement, options):
    first, other = torch.arange(1.0, 13), torch.arange(12.0, 0, -1)
    next(batches := iter(loader := weighted(first.clone(), replacement, **options)))
    if changed == "in mid-epoch":
        loader.sampler.weights.copy_(other)
    state, rest = stored(loader.state_dict()), list(batches)
    (resumed := weighted(other, replacement, **options)).load_state_dict(state)
    with pytest.raises(stoker.StateError, match="other weights"):
        iter(resumed)
    resumed.sampler.weights = first.double()
    assert_same(list(resumed), rest)


@pytest.mark.parametrize("taken", [6, 7], ids=["on the last batch", "between epochs"])
def test_weights_may_change_when_nothing_is_left_of_the_epoch(taken):
    _, state, _ = midway(weighted(torch.ones(12)), taken)
    (resumed := weighted(torch.arange(1.0, 13))).load_state_dict(state)
    assert len(list(resumed) + list(resumed)) == {6: 6, 7: 12}[taken]


def batched(size=3, drop_last=False, sampler=None, **options):
    batches = data.BatchSampler(sampler or data.RandomSampler(range(20)), size, drop_last)
    return stoker.DataLoader(range(20), batch_sampler=batches, **options)


@pytest.mark.parametrize(
    ("saved", "changed", "text"),
    [
        ({}, {"size": 4}, "BatchSampler of batch_size: 3, and this loader has 4"),
        ({}, {"drop_last": True}, "drop_last: False, and this loader has True"),
        ({"seed": 0}, {"drop_last": True}, "drop_last: False"),
        ({"sampler": Rewinding(lambda: range(20))}, {"size": 2}, "BatchSampler of batch_size"),
        (
            {"sampler": data.SequentialSampler(range(20))},
            {"sampler": data.SequentialSampler(range(19))},
            "a sampler of: 20 samples",
        ),
        (
            {"sampler": data.DistributedSampler(range(19), 2, 0)},
            {"sampler": data.DistributedSampler(range(19), 2, 0, drop_last=True)},
            "drop_last=False",
        ),
    ],
)
def test_other_batches(saved, changed, text):
    _, state, _ = midway(batched(**saved))
    with pytest.raises(stoker.StateError, match=text):
        batched(**saved | changed).load_state_dict(state)


class Zipped:
    def __init__(self, *parts):
        self.parts = parts

    def __len__(self):
        return len(self.parts[0])

    def __getitem__(self, index):
        return [part[index] for part in self.parts]


class Transformed(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda part: part,
        Transformed,
        lambda part: data.ConcatDataset([range(2), part]),
        lambda part: Zipped(Zipped(part), range(12)),
    ],
)
def test_another_split_of_equal_length(wrap):
    def make(seed):
        parts = data.random_split(range(20), [12, 8], torch.Generator().manual_seed(seed))
        return stoker.DataLoader(wrap(parts[0]), 2)

    _, state, batches = midway(loader := make(0))
    (other := make(1)).load_state_dict(state)
    for _ in range(2):
        with pytest.raises(stoker.StateError, match="another split"):
            list(other)
    (same := make(0)).load_state_dict(state)
    assert_same(list(same), list(batches))
    with pytest.warns(stoker.DataWarning, match="another split"):
        make(1).load_state_dict(loader.state_dict())


@OPTIONS
def test_a_split_that_is_chosen_after_loading_fits(options):
    def make():
        return stoker.DataLoader(data.Subset(range(20), range(8)), 2, **options)

    (loader := make()).dataset.indices = range(8, 16)
    _, state, batches = midway(loader)
    (resumed := make()).load_state_dict(state)
    resumed.dataset.indices = list(range(8, 16))
    assert_same(list(resumed), list(batches))


def test_a_deleted_empty_mark_is_damage():
    _, state, _ = midway(stoker.DataLoader(range(8), num_workers=2, seed=0), 0)
    assert state["state"][1]["marks"].pop() == {}
    with pytest.raises(stoker.StateError, match="damaged"):
        stoker.DataLoader(range(8), num_workers=2, seed=0).load_state_dict(state)
    old, _ = torch.load(HERE / "format_1.pt", weights_only=True)["workers"]
    old["marks"].append({})
    with pytest.raises(stoker.StateError, match="damaged"):
        saved_loaders()["workers"].load_state_dict(old)


def shuffled(**options):
    seed_everything(0)
    return stoker.DataLoader(Noisy(12), 2, shuffle=True, **options)


@OPTIONS
@pytest.mark.parametrize("step", [1, 3, 6])
def test_a_state_after_a_peek_follows_the_loop(step, options):
    batches = iter(loader := shuffled(**options))
    list(itertools.islice(batches, step))
    next(iter(loader))
    # After one batch each, either iterator could be the loop's.
    with pytest.warns(stoker.DataWarning) if step == 1 else contextlib.nullcontext():
        state = stored(loader.state_dict())
    rest = [list(batches), list(loader)]
    (resumed := shuffled(**options)).load_state_dict(state)
    assert_same([list(resumed), list(resumed)], rest)


def test_a_state_after_an_evaluation_follows_the_loop_and_says_so():
    _, _, batches = midway(loader := shuffled())
    list(loader)
    with pytest.warns(stoker.DataWarning, match="open after 2 batches.*follows the earlier one"):
        state = loader.state_dict()
    rest = list(batches)
    (resumed := shuffled()).load_state_dict(state)
    assert_same(list(resumed), rest)


def test_an_iterator_that_looked_at_one_batch_before_training_is_passed_over():
    next(kept := iter(loader := shuffled()))
    _, state, batches = midway(loader)
    rest = list(batches)
    with pytest.warns(stoker.DataWarning, match="follows the latest one"):
        between = loader.state_dict()
    following = list(loader)
    for saved, expected in ((state, rest), (between, following)):
        (resumed := shuffled()).load_state_dict(saved)
        assert_same(list(resumed), expected)
    del kept


@pytest.mark.parametrize(("batch_size", "taken"), [(2, 1), (2, 9), (12, 9)])
def test_an_iterator_that_stood_still_for_two_passes_is_ignored(batch_size, taken):
    def make():
        return stoker.DataLoader(range(12), batch_size, shuffle=True, seed=0)

    next(kept := iter(loader := make()))
    list(loader), list(loader)
    list(itertools.islice(loader, taken))
    (resumed := make()).load_state_dict(loader.state_dict())
    (unbroken := make()).set_epoch(3)
    assert_same(list(resumed), list(unbroken)[taken:] or list(unbroken))
    del kept


CHECKPOINTED = {
    "no workers": shuffled,
    "workers": lambda: shuffled(num_workers=2, persistent_workers=True),
    "seeded": lambda: shuffled(seed=0),
    "own state": lambda: stoker.DataLoader(Counting(), 2, num_workers=1),
    "stream": lambda: stoker.DataLoader(as_stream(Rewinding), 2),
}


@pytest.mark.parametrize("name", CHECKPOINTED)
@pytest.mark.parametrize("taken", [2, 9], ids=["in mid-epoch", "between epochs"])
def test_torchs_distributed_checkpoint(name, taken, tmp_path):
    with CHECKPOINTED[name]() as loader:
        _, _, batches = midway(loader, taken)
        dcp.save({"loader": loader}, checkpoint_id=tmp_path)
        expected = list(batches) or list(loader)
    with CHECKPOINTED[name]() as resumed:
        seed_everything(5)
        dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
        assert_same(list(resumed), expected)


@pytest.mark.parametrize("name", ["replayed", "seeded", "workers", "stream"])
def test_format_1_inside_a_distributed_checkpoint_opens_once_it_is_converted(name, tmp_path):
    """Format 1 could be loaded from such a checkpoint only if it was saved between epochs."""
    stored_states = HERE / "format_1_between_epochs.pt"
    state, expected = torch.load(stored_states, weights_only=True)[name]
    assert state["format_version"] == 1
    dcp.save({"loader": state}, checkpoint_id=tmp_path / "old")
    dcp_to_torch_save(tmp_path / "old", tmp_path / "old.pt")
    with saved_loaders()[name] as loader:
        loader.load_state_dict(torch.load(tmp_path / "old.pt", weights_only=True)["loader"])
        assert two_epochs(loader) == expected


def test_a_map_style_state_dict_that_needs_arguments_is_left_out_with_a_warning():
    class Counted(Noisy):
        def state_dict(self, samples):
            raise AssertionError

        load_state_dict = state_dict

    with pytest.warns(stoker.DataWarning, match=r"Counted\.state_dict needs arguments"):
        _, state, batches = midway(stoker.DataLoader(Counted(), 2, num_workers=1))
    (resumed := stoker.DataLoader(Counted(), 2, num_workers=1)).load_state_dict(state)
    assert_same(list(resumed), list(batches))
