import copy
import itertools
import textwrap

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset

import stoker
from stoker.planning.programs import race
from tests.helpers import assert_parity, assert_same, seed_everything
from tests.planning.programs import collates
from tests.planning.programs.collates import COMPILED, PARTLY_COMPILED, pairs, records, token_lists
from tests.planning.programs.notebook import SIZE, define

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::stoker.DataWarning")


def loading(samples, collate, **options):
    """Each loader gets its own samples, which a `collate_fn` may change."""
    options = {"batch_size": 8, "shuffle": True, "collate_fn": collate, **options}
    return lambda: {"dataset": copy.deepcopy(samples), **options}


def collate_with(body):
    source = f"def collate(self, batch):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    names = {"pad_sequence": pad_sequence, "TABLE": torch.zeros(8, 20)}
    return define("return i", source, names=names).collate


@pytest.mark.parametrize("name", COMPILED)
def test_a_padding_collate_runs_a_batch_at_a_time(name):
    collate, samples = COMPILED[name]
    assert_parity(loading(samples(), collate), level="full", compiled=True)


@pytest.mark.parametrize("name", PARTLY_COMPILED)
def test_the_rest_of_a_collate_runs_as_written(name):
    collate, samples = PARTLY_COMPILED[name]
    arguments = loading(samples(), collate)
    assert_parity(arguments, level="partial", compiled=True)
    assert "from line" in str(stoker.DataLoader(**arguments()).explain())


@pytest.mark.fork
@pytest.mark.parametrize("collate", [collates.padded_lists, collates.with_draws(0.3)])
def test_collates_in_workers(collate):
    samples = Subset(pairs(), range(4, 36))
    assert_parity(loading(samples, collate, num_workers=2), (None,), compiled=True)


def test_draws_under_a_seed_are_those_of_the_plain_path():
    arguments = loading(pairs(), collates.with_draws(0.3))
    plain, compiled = (stoker.DataLoader(**arguments(), seed=3, optimize=o) for o in (False, True))
    assert_same(list(compiled), list(plain))
    assert compiled.stats().compiled_batches == 5


OWN_SAMPLES = [
    "return torch.tensor(self.lists[i]), self.labels[i]",
    "return torch.tensor([3] + self.lists[i][:6] + [4], dtype=torch.int32), torch.tensor(i)",
    "return self.tensors[i][1:].float() * 2, i",
    "ids = self.flat[self.starts[i] : self.starts[i + 1]]\n"
    "return torch.from_numpy(ids.astype(np.int64)), len(ids)",
    "x = torch.tensor(self.lists[i])\ny = x.clone()\ny[y < 300] = -100\ny[: i % 3] = 0\n"
    "return torch.cat([x, y]), x[0]",
    "x = self.tensors[i]\nout = torch.zeros(12)\nout[: len(x)] = x\nreturn out, x.shape[0]",
]


def own_dataset(body):
    lists = token_lists(SIZE)
    return define(
        body,
        lists=lists,
        labels=[0.5] * SIZE,
        tensors=list(map(torch.tensor, lists)),
        flat=np.concatenate(lists).astype(np.uint16),
        starts=np.cumsum([0, *map(len, lists)]),
    )


@pytest.mark.parametrize("body", OWN_SAMPLES)
@pytest.mark.parametrize(
    "collate",
    [collates.padded_tensors, collates.longest_first, stoker.PadCollate(-1, 4, "left", masks=True)],
)
def test_a_users_class_gives_its_sequences_to_a_collate(body, collate):
    # The sorting collate hands on each sample's label, which is not compiled for a tensor.
    is_compiled = collate is not collates.longest_first or not body.endswith(("tensor(i)", "x[0]"))
    assert_parity(loading(own_dataset(body), collate), compiled=is_compiled)


def test_pad_collate_walks_a_dict():
    body = (
        "return {'x': self.lists[i][:7], 'more': (self.labels[i], f'n{i}', self.flat[i : i + 2])}"
    )
    collate = stoker.PadCollate({"x": 9}, fields=["x"], lengths=True)
    assert_parity(loading(own_dataset(body), collate), level="full", compiled=True)


def test_lists_that_are_padded_in_the_dataset():
    body = "ids = self.lists[i][:8]\nreturn torch.tensor(ids + [0] * (8 - len(ids))), len(ids)"
    assert_parity(loading(own_dataset(body), None), level="full", compiled=True)


PADDED = "padded = pad_sequence([torch.tensor(r['ids']) for r in batch], True)\n"


@pytest.mark.parametrize(
    "body",
    [
        "n = 0\nfor r in batch:\n    n = max(n, len(r['ids']))\nreturn padded, n",
        "for r in batch:\n    n = len(r['ids'])\nreturn padded, n",
        "seen = []\nfor r in batch:\n    seen.append(len(seen))\nreturn padded, seen",
        "seen = []\nfor r in batch:\n    seen.append(1)\n    seen.append(2)\nreturn padded, seen",
        "seen = [0]\nfor r in batch:\n    seen.append(r['label'])\nreturn padded, seen",
        "s = []\nfor r in batch:\n    if r['label']:\n        s.append(1)\nreturn padded, s",
        "return padded, [r['label'] for r in batch if len(r['ids']) > 3]",
        "last = {}\nfor r in batch:\n    last['n'] = r['label']\nreturn padded, last",
        "for r in batch:\n    r['ids'] = r['ids'] + [0]\nreturn padded",
        "for r in batch:\n    r['ids'].append(0)\nreturn padded",
        "for i, r in enumerate(batch):\n    padded[i, :1] = padded[0, :1] + 1\nreturn padded",
        "view = padded.t()\nfor i in range(len(batch)):\n    padded[i, :1] = view[0, :1]\n"
        "return padded",
        "out = torch.zeros(8, 8)\nfor i, r in enumerate(batch):\n    out[i, :3] = 1\n"
        "    out[:3, i] = 2\nreturn padded, out",
        "out = torch.zeros(8, 9)\nfor i, r in enumerate(batch):\n"
        "    out[i, :3] = torch.tensor(r['ids'][:1])\nreturn padded, out",
        "for i, r in enumerate(batch):\n    padded[i, :1] = r['ids'][:1]\nreturn padded",
        "for i, r in enumerate(batch):\n    TABLE[i, :2] = 1\nreturn padded, TABLE.clone()",
        "rows = [padded[i] for i in range(len(batch))]\npadded[:, 0] = 0\nreturn torch.stack(rows)",
        "shared = {}\nall = [shared for r in batch]\nfor d, r in zip(all, batch):\n"
        "    d['n'] = r['label']\nreturn padded, [d['n'] for d in all]",
        "a = [torch.tensor(r['ids'][:1]) for r in batch]\nx = torch.stack(a)\nx[0] = 0\n"
        "return x, torch.stack(a)",
        "return padded, batch[-1]['label'], batch[0]['ids']",
        "return torch.tensor([r['ids'] for r in batch])",
        "return padded, torch.tensor([r['ids'][:1] + [0.5] for r in batch])",
        "return padded, torch.tensor([r['ids'][:1] for r in batch], dtype=torch.uint8)",
        "return pad_sequence([r['ids'] for r in batch])",
        "return pad_sequence([torch.tensor(r['ids'][2:]) for r in batch])",
        "return pad_sequence([torch.tensor(r['ids']) for r in batch], padding_value=0.5)",
        "return padded, torch.tensor([r['ids'][3] for r in batch])",
        "a = [r['ids'] + [1] for r in batch]\nb = [x if len(x) > 5 else x + [2] for x in a]\n"
        "for x in b:\n    x.append(7)\nreturn padded, a, b",
        "one = [0] * 3\na = [one for r in batch]\na[0].append(1)\nreturn padded, a",
        "view = padded[: np.int64(1)]\npadded[0] = 5\nreturn torch.stack([view for r in batch])",
        "rows = [dict(r) for r in batch]\nany(r.pop('label') == r['ids'][0] * 0 for r in rows)\n"
        "return padded, [len(r) for r in rows]",
        "print(end='')\nreturn padded, sorted(locals())",
    ],
)
def test_what_depends_on_order_or_identity_gives_torchs_batches_or_errors(body):
    assert_parity(loading(records(), collate_with(PADDED + body)))


@pytest.mark.parametrize(
    "odd", [[], [2**40], [True, False], [1, 2.5], (1, 2), None, [np.int64(3)], torch.ones(2)]
)
@pytest.mark.parametrize("collate", [collates.padded_lists, collates.filled_rows, collates.joined])
def test_an_odd_sample_gives_torchs_batch_or_error(collate, odd):
    samples = pairs()
    samples[17] = odd, 0
    assert_parity(loading(samples, collate), level="full")


def test_planning_does_not_write_to_a_tensor_that_max_gives():
    limit = torch.tensor(1)
    source = f"def collate(self, batch):\n    {PADDED}    return max(padded.sum() * 0, L).fill_(3)"
    names = {"pad_sequence": pad_sequence, "L": limit}
    collate = define("return i", source, names=names).collate
    stoker.DataLoader(**loading(records(), collate)()).explain()
    assert limit == 1


def test_a_batch_that_falls_back_is_counted():
    samples = pairs()
    samples[17] = [1, 2.5], 0
    loader = stoker.DataLoader(**loading(samples, collates.cut_or_padded)())
    list(loader)
    assert (loader.stats().compiled_batches, sum(loader.stats().fallbacks.values())) == (4, 1)


def test_changes_between_batches_show():
    def change(loader, epoch, step):
        loader.collate_fn.value = step
        loader.dataset[step + 9]["ids"] = [5] * 20

    def arguments():
        return loading(records(), collates.Padder())()

    assert_parity(arguments, between=change, compiled=True)


@pytest.mark.parametrize("name", ["tensor", "stack", "cat"])
def test_a_replaced_function_is_called(name, monkeypatch):
    original = getattr(torch, name)
    monkeypatch.setattr(torch, name, lambda *a, **k: original(*a, **k) + 1)
    collate, samples = COMPILED["each padded"]
    assert_parity(loading(samples(), collate), level="none")


@pytest.mark.parametrize("collate", [stoker.PadCollate(), lambda batch: list(zip(*batch))])  # noqa: B905
def test_a_list_is_left_to_a_collate_that_would_gain_nothing(collate):
    assert_parity(loading(pairs(), collate), level="none")


@pytest.mark.parametrize("seed", range(25))
def test_generated_slices_and_joins_equal_torch(seed):
    seed_everything(seed)
    pick = np.random.default_rng(seed).choice

    def end():
        return pick(["", "2", "-3", "0", "n", "-n", "len(x) - n", "20"])

    parts = [pick([f"x[{end()}:{end()}]", "[7] * (n - 1)", "[n, 4]", "n * [n]"]) for _ in range(3)]
    body = (
        f"rows = [{' + '.join(parts)} for x, n in batch]\n"
        "width = max(len(row) for row in rows) + 1\n"
        "return torch.tensor([row + [0] * (width - len(row)) for row in rows])"
    )
    assert_parity(loading(pairs(), collate_with(body)), (None,), compiled=True)


def test_an_empty_first_sample_does_not_stop_the_plan():
    samples = [([], 0), *pairs(count=39)]
    assert_parity(loading(samples, collates.padded_lists), level="full", compiled=True)


@pytest.mark.parametrize(("own_seconds", "compiled"), [(1, 20), (3, 36)])
def test_the_quicker_way_is_kept(own_seconds, compiled, monkeypatch):
    """The clock makes each timed batch of the plan take 2 seconds."""
    steps = itertools.cycle([0, 2] * 4 + [0, own_seconds] * 4)
    monkeypatch.setattr(race, "perf_counter", itertools.accumulate(steps).__next__)
    arguments = loading(pairs(count=320), collates.padded_lists)
    assert_parity(arguments)
    loader = stoker.DataLoader(**arguments())
    assert "the quicker way is kept" in str(loader.explain())
    list(loader)
    assert loader.stats().compiled_batches == compiled
    assert loader.explain().level == ("full" if own_seconds > 2 else "none")
    assert (race.LOST in str(loader.explain())) == (own_seconds < 2)
