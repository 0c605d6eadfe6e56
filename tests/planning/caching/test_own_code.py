"""`cache=` on a dataset's own code, with no declaration."""

import collections
import json
import os
import pickle
import random
import wave
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import stoker
from stoker.planning.caching.recorder import Saving
from tests.helpers import assert_parity
from tests.planning.caching import generated
from tests.planning.programs.notebook import SIZE, define

pytestmark = [
    pytest.mark.parity,
    pytest.mark.usefixtures("everything_pays"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

MEMBERS = """
SHIFT = 1

@property
def scale(self):
    return self.options["scale"]

def load(self, i, offset=0):
    return np.load(self.paths[i]) * self.scale + offset

def __hidden(self, x):
    return x + self.SHIFT
"""


@pytest.fixture
def dataset_for(tmp_path):
    def make(body, **more):
        paths = [tmp_path / f"{number}.npy" for number in range(SIZE)]
        for number, path in enumerate(paths):
            np.save(path, np.arange(6.0) + number)
        attributes = dict(paths=paths, options={"scale": 2}, table=np.ones((SIZE, 6)), log=[])
        attributes["records"] = [(number, [number]) for number in range(SIZE)]
        names = {"GAIN": 3, "json": json, "pickle": pickle, "wave": wave}
        return define(body, MEMBERS, names=names, **attributes | more)

    return make


def check(make, between=None, *, hits, workers=0):
    """Three epochs equal torch's, and the last has this many hits."""
    loaders = []

    def step(loader, epoch, step):
        loaders.append(loader.stats() if isinstance(loader, stoker.DataLoader) else None)
        if between is not None and (epoch, step) == (1, 0):
            between(loader.dataset)

    def arguments():
        return dict(dataset=make(), batch_size=4, shuffle=True, num_workers=workers)

    assert_parity(arguments, (None,) * 3, step, cache="1MB")
    assert hits is None or loaders[-1].cache_hits == hits


CACHED = {
    "whole sample": "return np.sort(self.load(i))[::-1].copy(), str(self.paths[i].stem)",
    "up to a draw": "x = self.load(i, 1)\nx *= random.random()\nreturn self.__hidden(x)",
    "inside a branch": "if self.options and i % 2:\n    x = self.load(i)\n    x += np.random.rand()\n"
    "else:\n    x = np.sort(self.table[i])\n    x[0] = torch.rand(()).item()\nreturn x",
    "an argument": "return np.random.permutation(np.load(self.paths[i]) * GAIN)",
    "with": "with open(self.paths[i], 'rb') as file:\n    x = np.load(file)\nreturn x + np.random.rand()",
    "loops": "x = [float(v) for v in self.load(i)]\nfor k in range(2):\n    x.append(k)\n"
    "random.shuffle(x)\nreturn np.array(x)",
    "the dataset's own objects": "n, items = self.records[i]\nrow = self.table[i]\nx = np.sort(self.load(n))\n"
    "draw = random.random()\nitems.append(draw)\nrow += draw\nreturn x, len(self.records[i][1]), self.table[i].copy()",
    "a changed slice": "ids = self.records[i][1][:4]\nids.append(9)\nother = self.records[i][1][:4]\nx = np.sort(self.load(i))\n"
    "other.append(random.random())\nreturn x, ids, other",
    "two slices": "a, x = None, np.sort(self.load(i))\na = self.records[i][1][:]\nb = self.records[i][1][:]\nrandom.shuffle(x)\na += [1]\nreturn x, a, b",
    "NaN": "x = np.sort(self.load(i))\nmissing = [np.nan][0]\nrandom.random()\nreturn x, missing is np.nan",
    "lookups": "from numpy import sort\nx = sort(self.load(i)) * getattr(self, 'gain', 2) + self.options.get('shift', 1)\n"
    "return x, hasattr(self, 'log'), 'scale' in self.options",
    "views": "x = self.load(i)\ny = x[1:]\ny[0] = random.random()\nreturn x",
    "a closure": "x = self.load(i)\nshift = lambda y: y + self.SHIFT\nx = shift(x)\nshift = None\nreturn x * random.random()",
}


@pytest.mark.parametrize(
    "workers", [0, pytest.param(2, marks=[pytest.mark.fork, pytest.mark.slow])]
)
@pytest.mark.parametrize("name", CACHED)
def test_repeatable_work_is_done_once(dataset_for, name, workers):
    is_changing = name == "the dataset's own objects" and not workers
    check(lambda: dataset_for(CACHED[name]), hits=None if is_changing else SIZE, workers=workers)


def test_a_file_that_is_read_after_a_draw(dataset_for):
    body = "random.random()\nreturn np.load(self.paths[i]), self.load((i + 1) % 24), self.load(i, random.random())"
    loader = stoker.DataLoader(dataset_for(body), 4, cache="1MB")
    for _ in range(2):
        list(loader)
    assert (loader.stats().cache_hits >= 3 * SIZE, loader.stats().cache_misses) == (True, 0)
    check(lambda: dataset_for(body), hits=None)


NOISE = random.Random()


class Noisy:
    @property
    def level(self):
        return NOISE.random()


EFFECTS = [
    "self.log.append(i)\nx = len(self.log)",
    "log = self.log\nlog += [i]\nx = len(log)",
    "self.options['scale'] += 1\nx = self.scale",
    "self.SHIFT += 1\nx = self.SHIFT",
    "row = self.table[i][:3]\nrow += 1\nx = row.sum()",
    "(row,) = [self.table[i]]\nrow[0] += 1\nx = row.sum()",
    "x = np.add(self.table[i], 1, out=self.table[i]).sum()",
    "n, items = self.records[i]\nitems.append(n)\nx = len(items)",
    "global GAIN\nGAIN += 1\nx = GAIN",
    "x = torch.zeros(()).normal_()",
    "x = next(map(lambda _: random.random(), 'a'))",
    "x = sorted(range(9), key=lambda _: random.random())[0]",
    "x = next(self.counter)",
    "x = self.generator.random()",
    "try:\n    x = int('one')\nexcept ValueError:\n    x = random.random()",
    "import random as other\nx = other.random()",
    "x = len(locals()) + random.random()",
    "with open(f'{self.paths[i]}.log', 'a') as file:\n    file.write('.')\n    x = file.tell() > 0\n"
    "os.remove(f'{self.paths[i]}.log')",
    "x = 1 // (i % 5)",
    "row = self.table[i][None]\nrow.shape = 2, 3\nrandom.random()\nx = row",
    "present = set(range(99)) - set(range(8, 90)) - {i}\nx = random.choice(list(present))",
    "x = np.loadtxt(['1'], converters={0: lambda text: self.generator.random()})",
    "x = pickle.loads(self.pickled).level",
    "x = np.sort(self.odd)[0]['a']",
]


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_or_a_draw_happens_every_time(dataset_for, effect):
    def make():
        NOISE.seed(0)
        more = dict(pickled=pickle.dumps(Noisy()), odd=np.zeros(2, [("a", "i4"), ("b", "O")]))
        body = f"y = np.sort(self.load(i))\n{effect}\nreturn x, y"
        return dataset_for(body, counter=iter(range(999)), generator=random.Random(0), **more)

    check(make, hits=None)


@pytest.mark.parametrize("seed", range(60))
def test_generated_programs_equal_torch(seed):
    generated.check(seed)


def rewrite(dataset):
    before = os.stat(dataset.paths[3])
    np.save(dataset.paths[3], np.zeros(6))
    os.utime(dataset.paths[3], ns=(before.st_atime_ns, before.st_mtime_ns))


def other_load(self, i):
    return np.load(self.paths[i]) + 7


CHANGES = {
    "file": rewrite,
    "order": lambda dataset: dataset.paths.reverse(),
    "option": lambda dataset: dataset.options.update(scale=5),
    "type": lambda dataset: dataset.options.update(scale=2j),
    "array": lambda dataset: dataset.table.fill(9),
    "class attribute": lambda dataset: setattr(type(dataset), "SHIFT", 4),
    "shadowing": lambda dataset: setattr(dataset, "SHIFT", 4),
    "global": lambda dataset: type(dataset).load.__globals__.update(GAIN=4),
    "method": lambda dataset: setattr(type(dataset), "load", other_load),
    "default": lambda dataset: setattr(type(dataset).load, "__defaults__", (8,)),
    "property": lambda dataset: setattr(type(dataset), "scale", 0.5),
    "alias": lambda dataset: setattr(dataset, "second", np.zeros((SIZE, 6))),
    "new attribute": lambda dataset: setattr(dataset, "extra", 1),
    "new item": lambda dataset: dataset.options.update(extra=1),
    "new key": lambda dataset: dataset.options.update({3: 0}),
    "length": lambda dataset: dataset.log.append(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(dataset_for, change):
    body = (
        "x = np.sort(self.load(i)) + self.table[i] * GAIN - self.second[i] + self.SHIFT\n"
        "x = x + getattr(self, 'extra', 0) + self.options.get('extra', 0) + (3 in self.options)\n"
        "x = x * 2 if self.log else x\nreturn x * random.random()"
    )

    def make():
        dataset = dataset_for(body)
        dataset.second = dataset.table
        return dataset

    check(make, CHANGES[change], hits=SIZE)


READS_OF_OTHER_FILES = {
    "a directory": "x = pandas.read_parquet(self.root / 'parts')['x'].sum()",
    "a list": "x = pandas.read_parquet([str(self.root / 'parts/0.parquet')])['x'].sum()",
    "a method": "x = tree.parse(self.root / 'a.xml').parse(self.root / 'b.xml').text",
}


@pytest.mark.parametrize("name", READS_OF_OTHER_FILES)
def test_a_file_that_is_not_a_readers_first_argument(tmp_path, name):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    (tmp_path / "parts").mkdir()
    (tmp_path / "a.xml").write_text("<a/>")

    def write(number):
        pandas.DataFrame({"x": [number]}).to_parquet(tmp_path / "parts/0.parquet")
        (tmp_path / "b.xml").write_text(f"<b>{number}</b>")

    def make():
        write(1)
        body = f"{READS_OF_OTHER_FILES[name]}\nreturn x"
        return define(body, names={"pandas": pandas, "tree": ElementTree}, root=tmp_path)

    check(make, lambda _: write(22), hits=None)


def test_pillows_own_randomness_is_not_kept():
    pillow = pytest.importorskip("PIL.Image")
    body = "return np.array(Image.fromarray(np.eye(30, dtype='u1')).effect_spread(9))"
    loader = stoker.DataLoader(define(body, names={"Image": pillow}), SIZE, cache="1MB")
    assert not torch.equal(*loader, *loader)


@pytest.mark.linux
def test_a_file_that_is_written_through_a_memory_map(dataset_for):
    def make():
        dataset = dataset_for("return np.sort(self.load(i))")
        dataset.labels = np.load(dataset.paths[3], mmap_mode="r+")
        dataset.labels[0] = 1
        return dataset

    check(make, lambda dataset: dataset.labels.fill(7), hits=None)


def test_the_room_of_outdated_results_is_reused(dataset_for):
    dataset = dataset_for("return np.sort(np.tile(self.load(i), self.repeats))", repeats=500)
    loader = stoker.DataLoader(dataset, 4, cache="900KB")
    for repeats in (500, 300, 600, 550):
        dataset.repeats = repeats
        for hits in (0, SIZE):
            assert next(iter(list(loader))).shape == (4, 6 * repeats)
            assert loader.stats().cache_hits == hits
    assert 600_000 < loader.stats().cache_bytes <= 900_000


def test_parts_of_one_class_keep_their_own_results(dataset_for):
    def make():
        first = dataset_for("return np.sort(self.load(i))")
        second = pickle.loads(pickle.dumps(vars(first))) | {"options": {"scale": 7}}
        other = type(first)()
        vars(other).update(second)
        return torch.utils.data.ConcatDataset([first, other])

    check(make, hits=2 * SIZE)


READERS = {
    "json": (lambda path: path.write_text("[1, 2]"), "json.loads(path.read_text())"),
    "pickle": (lambda path: path.write_bytes(pickle.dumps([1])), "pickle.load(open(path, 'rb'))"),
    "torch": (lambda path: torch.save(torch.ones(2), path), "torch.load(path, weights_only=True)"),
    "text": (lambda path: path.write_text("1 2"), "np.loadtxt(path)"),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", READERS)
def test_the_usual_readers(dataset_for, name):
    write, read = READERS[name]

    def make():
        dataset = dataset_for(f"path = self.paths[i]\nx = {read}\nreturn x, random.random()")
        for path in dataset.paths:
            write(path)
        return dataset

    check(make, hits=SIZE)
    assert "up to <cell" in (text := str(stoker.DataLoader(make(), cache="1MB").explain()))
    assert ":7 " in text


def test_explain_says_what_is_kept_and_changes_nothing(dataset_for):
    body = "x = np.sort(np.tile(self.load(i), 500))\nrow = self.table[i][:2]\nrow += 1\nreturn x * random.random()"
    loader = stoker.DataLoader(dataset := dataset_for(body), 4, cache="1MB")
    state = random.getstate()
    before = loader.explain()
    assert (random.getstate(), dataset.table.max()) == (state, 1)
    list(loader)
    for explanation in (before, loader.explain()):
        assert "Own.__getitem__, up to <cell" in str(explanation)
        assert SIZE * 24_000 < explanation._cache_bytes < SIZE * 28_000
    list(loader)
    assert loader.stats().cache_saved_seconds > 0


def test_explain_leaves_the_members_of_records_alone(dataset_for):
    records = [collections.namedtuple("Record", "n box")(0, np.ones(2))] * SIZE
    dataset = dataset_for("n, box = self.records[i]\nbox *= 2\nreturn box", records=records)
    stoker.DataLoader(dataset, 4, cache="1MB").explain()
    assert records[0].box.tolist() == [1, 1]


def test_pandas_can_read_the_callers_variables(dataset_for):
    frame = pytest.importorskip("pandas").DataFrame({"n": range(SIZE)})
    body = "x = np.sort(self.load(i))\ni = i // 2\nreturn x, self.frame.query('n == @i').n.item()"
    check(lambda: dataset_for(body, frame=frame), hits=None)


def test_with_nothing_to_keep_it_says_so_and_stops_looking(dataset_for):
    loader = stoker.DataLoader(dataset_for("global GAIN\nreturn random.random()"), 4, cache="1MB")
    list(loader)
    with pytest.warns(stoker.DataWarning, match="nothing to cache"):
        list(loader)
    assert loader.explain().level == "none"


def test_bytes_are_kept_before_floats_and_copies_are_not_kept(monkeypatch):
    monkeypatch.undo()
    path, pixels, floats = Saving(1e-5, 300), Saving(1.2e-3, 560_000), Saving(2e-3, 2_240_000)
    assert pixels.is_better(path)
    assert not floats.is_better(pixels)
    assert Saving(2e-3, 150_000).is_better(pixels)
    assert not Saving(1e-4, 560_000).is_better(Saving())
