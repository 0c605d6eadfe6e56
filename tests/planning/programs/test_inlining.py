"""Helpers, properties, wrappers and subclasses, which a compiled `__getitem__` sees through."""

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from stoker.planning.programs.gathering import Ungathered
from tests.helpers import assert_parity
from tests.planning.programs.notebook import SIZE, WORKERS, assert_compiled, define
from tests.planning.programs.test_programs import contents

pytestmark = pytest.mark.parity

INSIDE = [
    ("return self.row(i, by=2)", "def row(self, i, *, by, add=1): return self.t[i] * by + add"),
    ("return self.p[i]", "@property\ndef p(self): return self.a"),
    ("return self.f(self.t[i])", "@staticmethod\ndef f(x): return x / 2"),
    ("return self.f(i), Own.f(i)", "K = 3\n@classmethod\ndef f(cls, i): return i * cls.K"),
    ("return self.f(self.t[i])", "f = lambda self, x: (x, x.long())"),
    ("assert 0 <= i < len(self), 'no'\nreturn i", ""),
    ("if not isinstance(i, int) or i >= len(self):\n    raise IndexError(i)\nreturn i", ""),
    ("rows = []\nfor k in range(3):\n    rows.append(self.t[i + k])\nreturn rows", ""),
    ("for k in (1, 2):\n    i += k\nreturn i", ""),
    (
        "return self.words[i].split('o')[1].upper(), '%s/%03d' % (self.words[i], i), '{}'.format(i)",
        "",
    ),
    ("return os.path.splitext(os.path.basename(self.words[i]))[0], Path(self.words[i]).stem", ""),
    ("return self.named.get(self.texts[i] + '0', -1), self.words.index(self.words[i])", ""),
    ("return 1 if '2' in self.words[i] else 0.5, i not in (3, 4), 2 < i <= 9, not i % 3", ""),
    (
        "if i % 2 and self.n:\n    y = 'a'\nelif i > 9:\n    y = 'b'\nelse:\n    y = str(i)\nreturn y",
        "",
    ),
    (
        "return self.f(i)",
        "def f(self, i):\n    if i > 3:\n        return i\n    else:\n        return 0",
    ),
    ("return f'{self.order[i]}.jpg', '%.2f' % self.a[i, 0, 0]", ""),
    ("d = {'x': i}\nview = d.values()\nd['y'] = 2 * i\nreturn tuple(view)", ""),
    ("return tuple(column[i] for column in (self.t, self.a)), [*self.pairs[0], i]", ""),
]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(("body", "members"), INSIDE)
def test_listed_constructs_are_compiled(body, members, workers):
    assert_compiled(define(body, members, **contents()), workers, shuffle=True)


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return [2 * value for value in super().__getitem__(index)]


class WithIndex(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return *self.inner[index], index


@pytest.mark.parametrize("workers", [0, 2])
def test_subclasses_and_wrappers_are_compiled(workers):
    doubled = Doubled(torch.rand(SIZE, 2), torch.arange(SIZE))
    assert_compiled(doubled, workers)
    assert_compiled(WithIndex(data.Subset(doubled, list(range(SIZE))[::-1])), workers, shuffle=True)


@pytest.mark.parametrize(
    "check", ["assert i != 13", "if i == 13 or i < 0:\n    raise KeyError(i)", "self.ints[i * 6]"]
)
def test_a_failed_check_gives_torchs_error_for_its_batch_alone(check):
    dataset = define(f"{check}\nreturn i", **contents())
    assert_parity(lambda: dict(dataset=dataset, batch_size=12), level="full")
    loader = stoker.DataLoader(dataset, 12, skip_errors=SIZE)
    list(loader)
    assert loader.stats().compiled_batches == 1
    ((reason, count),) = loader.stats().fallbacks.items()
    assert (":6 `" in reason, count) == (True, 1)


UNSEEN = [
    "x = self.captions[i]\nif isinstance(x, list):\n    x = random.choice(x)\nreturn x",
    "if i == 13:\n    if self.n:\n        return random.random()\n    raise KeyError\nreturn 0.5",
    "x = torch.as_tensor(self.clips[i])\nif len(x) > 2:\n    x = x[torch.randperm(3)[:2]]\nreturn x",
    "assert i != 13, self.ints.append(i)\nreturn len(self.ints)",
]


@pytest.mark.parametrize("batch_size", [8, 3])
@pytest.mark.parametrize("body", UNSEEN)
def test_code_that_the_first_sample_skips_runs_in_a_worker(body, batch_size):
    def arguments():
        captions = ["one"] * 3 + [list("abcdef")] * SIZE
        clips = [np.arange(2 + (k > 2)) for k in range(SIZE)]
        dataset = define(body, captions=captions, clips=clips, n=1, ints=[])
        return dict(dataset=dataset, batch_size=batch_size, num_workers=1)

    assert_parity(arguments, [None])


def test_a_set_is_kept_as_workers_would_keep_it():
    def arguments():
        dataset = define("return i in self.hard", hard={1})
        return dict(dataset=dataset, batch_size=8, num_workers=1, persistent_workers=True)

    def between(loader, epoch, step):
        loader.dataset.hard.add(5 + step)

    assert_parity(arguments, between=between, level="full", compiled=True)


def test_a_descriptor_that_only_sets_is_read_from_the_instance():
    flag = type("Flag", (), {"__set__": lambda *_: None})()
    body = "return i if self.train else 2 * i"
    assert_compiled(define(body, "train = FLAG", names={"FLAG": flag}, train=False))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_branch_does_not_warn_for_samples_that_skip_it():
    dataset = define("x = self.x[i]\nreturn 1 / x if x > 0 else 0.0", x=[*np.arange(SIZE) * 1.0])
    assert_parity(lambda: dict(dataset=dataset, batch_size=12))
    assert "has to work for every sample" in str(stoker.DataLoader(dataset, 12).explain())


def test_batching_is_tried_again_after_many_fallbacks():
    dataset = define("return torch.tensor(self.x[i])", x=[0.5, 1] + [0.5] * SIZE)
    loader = stoker.DataLoader(dataset, batch_sampler=[range(8)] * 4 + [range(8, 16)] * 20)
    list(loader)
    assert list(loader.stats().fallbacks.values()) == [4, 12]
    assert loader.stats().compiled_batches == 8


CHANGES = {
    "helper": lambda d: setattr(type(d), "get", lambda self, i: -i),
    "instance's helper": lambda d: setattr(d, "get", lambda i: torch.rand(())),
    "default": lambda d: setattr(type(d).get, "__defaults__", (5,)),
    "global": lambda d: type(d).get.__globals__.update(SHIFT=9),
    "inner attribute": lambda d: setattr(d.inner, "tensors", (torch.ones(SIZE),)),
}


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_behind_a_helper_is_seen_when_torch_would_see_it(change, options, request):
    if options:
        request.applymarker(pytest.mark.fork)

    def arguments():
        helper = "def get(self, i, by=2): return self.inner[i][0] * by + SHIFT"
        inner = data.TensorDataset(torch.arange(SIZE))
        dataset = define("return self.get(i)", helper, names={"SHIFT": 1}, inner=inner)
        return dict(dataset=dataset, batch_size=8, **options)

    def between(loader, epoch, step):
        if (epoch, step) == (0, 1):
            CHANGES[change](loader.dataset)

    assert_parity(arguments, between=between, level="full")


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.fork)])
def test_small_batches_are_not_said_to_be_compiled(workers):
    loader = stoker.DataLoader(define("return self.x[i]", x=np.eye(SIZE)), 3, num_workers=workers)
    assert loader.explain().level == "none"
    assert "batches of 4 or more" in str(loader.explain())
    list(loader)
    assert loader.stats().compiled_batches == 0
    assert list(loader.stats().fallbacks.values()) == [8] * workers


@pytest.mark.parametrize("part", ["[i, 3]", "[i][:2]", "[i : i + 9, -1]"])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_only_the_used_part_of_a_large_row_is_gathered(part, convert, monkeypatch):
    sizes, original = [], Ungathered.as_tensor
    monkeypatch.setattr(
        Ungathered, "as_tensor", lambda own: sizes.append(own.nbytes) or original(own)
    )
    rows = convert(np.random.default_rng(0).random((2 * SIZE, 2000)))
    assert_compiled(define(f"return self.x{part}", x=rows), shuffle=True)
    assert 0 < max(sizes) <= 12 * 9 * 8
