import collections
import linecache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import stoker
from tests.helpers import assert_parity
from tests.planning.programs.notebook import SIZE, assert_compiled, define

pytestmark = [
    pytest.mark.parity,
    pytest.mark.filterwarnings(
        "ignore::UserWarning",
        "ignore::RuntimeWarning",
        "ignore::DeprecationWarning",
        "error::stoker.DataWarning",
    ),
]


class Noisy(list):
    def __getitem__(self, index):
        return super().__getitem__(index) + torch.rand(1).item()


def contents():
    rng, n = np.random.default_rng(0), 3 * SIZE
    floats = rng.normal(0, 90, (n, 2, 3))
    return dict(
        t=torch.from_numpy(floats).float(),
        half=torch.from_numpy(floats).half(),
        strided=torch.from_numpy(floats).float().transpose(1, 2),
        labels=torch.arange(n) % 5,
        a=floats,
        b=rng.integers(256, size=(n, 4), dtype=np.uint8),
        tokens=rng.integers(50_000, size=n).astype(np.uint16),
        order=rng.permutation(n),
        wild=np.array([1.5, np.nan, 1e30, -np.inf] * n, np.float32),
        ints=list(range(n)),
        reals=rng.random(n).tolist(),
        words=[f"word{k}" for k in range(n)],
        texts=np.array([f"word{k}" for k in range(n)]),
        rows=rng.integers(-9, 9, (n, 3)).tolist(),
        ragged=[[1] * (1 + k % 13 // 12) for k in range(n)],
        mixed=[[k, k + 0.5 * (k % 7 == 6)] if k % 7 == 6 else [k, k] for k in range(n)],
        scalars=[(1, 2.5, True, 2**40)[k % 15 // 4] for k in range(n)],
        pairs=[(torch.full((2,), k), f"n{k}") for k in range(n)],
        pieces=[torch.ones(2, dtype=torch.float64 if k == 17 else torch.float32) for k in range(n)],
        noisy=Noisy(range(n)),
        named={"word3": 0, **{f"word{k}": k % 3 for k in range(n)}},
        encoded={"ids": rng.integers(99, size=(n, 5)).tolist(), "mask": [[1] * 5] * n},
        mean=torch.tensor([1.0, 2.0, 3.0]),
        n=4,
        off=None,
        calls=0,
        gaps=[[] if k == 12 else [k, k] for k in range(n)],
        records=[{"m": collections.UserDict(a=k)} for k in range(n)],
        top=np.full(n, 2**31 - 1, np.int32),
    )


INSIDE = [
    "return torch.tensor(self.a[i], dtype=torch.float32), self.labels[i]",
    "return self.t[i], self.ints[i], self.reals[i], self.words[i], i, 7",
    "return self.labels[i : i + self.n], self.labels[i + 1 : i + self.n + 1]",
    "x = self.tokens[i * 2 : i * 2 + 9].astype(np.int64)\nreturn torch.from_numpy(x[:-1]), x[1:]",
    "j = max(0, min(i - 3, len(self.ints) - 60))\nreturn self.b[j], j % 4, j // 3",
    "item = {k: torch.tensor(v[i]) for k, v in self.encoded.items()}\nitem['y'] = self.words[i]\nreturn item",
    "x, name = self.pairs[i]\nreturn {'x': x.float() / 255, 'name': name, 'more': (name, x)}",
    "return torch.FloatTensor(self.a[i]), torch.LongTensor([self.ints[i]]), torch.Tensor(self.rows[i])",
    "return (self.t[i] - self.mean) / 3.7, self.a[i] * 0.1 + self.a[i + 1], self.b[i] / 255",
    "return self.t[i].view(-1), self.a[i].reshape((3, 2)), self.t[i].unsqueeze(0).permute(2, 0, 1)",
    "x = self.t[self.order[i]]\nif self.off or self.off is not None:\n    x = self.off(x)\nreturn x, x",
    "'A docstring.'\nif torch.is_tensor(i):\n    i = i.tolist()\nreturn self.t[i, 0], self.a[i, :, 1:]",
    "return int(self.labels[i]), self.labels[i].item(), float(self.ints[i]), self.named[self.words[i]]",
    "return os.path.join('root', self.words[i] + '.jpg'), f'{i:04d}.png', str(Path('a') / self.words[i])",
    "return np.array(self.rows[i], dtype='float32'), self.t[i].long(), self.t[i].to(torch.bfloat16)",
    "return self.t[i : i + 2, 0], self.a[i : i + 3, :-1], self.order[i] * 2 + 1",
    "self = self.t\nreturn self[i]",
    "return self.strided[i] if self.n > 3 else None",
]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("body", INSIDE)
def test_listed_constructs_are_compiled(body, workers):
    if np.__version__.startswith("1.") and "self.a[i] * 0.1" in body:
        pytest.skip("arithmetic on arrays is compiled from NumPy 2 on")
    assert_compiled(define(body, **contents()), workers, shuffle=True)


def test_fields_share_no_memory_with_each_other_or_the_dataset():
    dataset = define(
        "x = self.t[i]\nreturn x, x, x.view(6), x[0], self.t[i : i + 1]", t=torch.zeros(SIZE, 2, 3)
    )
    batch = next(iter(stoker.DataLoader(dataset, 12)))
    for field in batch:
        field += 1
    assert all(field.is_contiguous() and (field == 1).all() for field in batch)
    assert not dataset.t.any()


@pytest.mark.fork
def test_memmaps_globals_and_subsets(tmp_path):
    np.arange(99, dtype=np.uint16).tofile(tmp_path / "tokens")
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "r")
    dataset = define("return DATA[i : i + 8].astype(int), i / 2", names={"DATA": tokens})
    for indices in (range(SIZE), list(range(SIZE)), np.arange(SIZE)[::-1]):
        assert_compiled(data.Subset(data.Subset(dataset, indices), range(12)), 2)


def test_a_class_in_a_file_with_a_closure():
    scale = 3

    class Local(data.Dataset):
        rows = torch.rand(SIZE, 2)

        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            return self.rows[index] * scale

    assert_compiled(Local())


OUTSIDE = [
    ("self.calls += 1\nreturn self.calls", "", "`self.calls += 1`: it changes something"),
    ("self.ints[i] = 0\nreturn self.ints[i - 1]", "", "it changes something outside the method"),
    ("self.ints.append(i)\nreturn len(self.ints)", "", "it changes something outside the method"),
    ("return self.t[i] + random.random()", "", ":6 `random.random()`"),
    ("return self.t[i] if i % 2 else 0.5", "", "it is not compiled for a tensor"),
    ("x = []\nif i % 2:\n    x.append(1)\nreturn x", "", "under a condition that may differ"),
    ("x = {0: 0}\nif i % 2:\n    x[0] = 1\nreturn x", "", "under a condition that may differ"),
    ("if i % 2:\n    x = 1\nreturn x", "", "it has no value yet"),
    ("if i % 2:\n    return 1\nreturn 2", "", "only some of the samples return here"),
    ("return self.noisy[i]", "", "test_programs.py:"),
    (
        "return self.p[i]",
        "p = property(lambda self: torch.rand(99))",
        ":7 `torch.rand(99)`: Stoker has no batched version",
    ),
    ("return self.t[i]", "def __getitems__(self, indices): return indices", "has __getitems__"),
    ("return self.q[i]", "def __getattr__(self, name): raise AttributeError", "__getattr__"),
    ("return self.t[i][[0, 1]]", "", "only a fixed int or slice"),
    ("return self.records[i]", "", "it returns a UserDict"),
    ("return self.top[i] + 1", "", "an integer may overflow"),
    ("return self.encoded.keys()", "", "not compiled for a view of a dict"),
    ("return self.t[i].add_(1)", "", "no batched version of .add_()"),
    ("return self.t[i] ** 2", "", "its operator is not compiled"),
    ("while i > 2:\n    i -= 2\nreturn i", "", "this kind of syntax is not compiled"),
    ("return self[i - 1] if self.n else 0", "", "nested too deeply"),
    ("return len(i)\nlen = 3", "", "it has no value yet"),
]


@pytest.mark.parametrize(("body", "members", "why"), OUTSIDE)
def test_anything_else_runs_as_written_and_explain_names_it(body, members, why):
    if np.__version__.startswith("1.") and "overflow" in why:
        pytest.skip("NumPy 1 widens the sum")
    assert_parity(
        lambda: dict(dataset=define(body, members, **contents()), batch_size=12), level="none"
    )
    assert why in str(stoker.DataLoader(define(body, members, **contents())).explain())


@pytest.mark.parametrize("name", ["gaps", "ragged", "mixed", "scalars", "pieces"])
@pytest.mark.parametrize("workers", [0, 2])
def test_one_odd_sample_gives_torchs_batch_or_error(name, workers):
    dataset = define(f"return torch.as_tensor(self.{name}[i])", **contents())
    assert_parity(lambda: dict(dataset=dataset, batch_size=12, num_workers=workers), level="full")


def test_source_that_is_not_the_running_code_is_not_believed():
    dataset = define("return i + 1")
    name = type(dataset).__getitem__.__code__.co_filename
    size, _, lines, _ = linecache.cache[name]
    linecache.cache[name] = size, None, [line.replace("+ 1", "+ 2") for line in lines], name
    assert_parity(lambda: dict(dataset=dataset, batch_size=12), level="none")


CHANGES = {
    "attribute": lambda d: setattr(d, "t", d.t + 1),
    "list item": lambda d: d.ints.reverse(),
    "dict item": lambda d: d.encoded.update(ids=d.encoded["mask"]),
    "branch": lambda d: setattr(d, "off", torch.neg),
    "type": lambda d: setattr(d, "ints", collections.UserList(d.reals)),
}


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_dataset_is_seen_when_torch_would_see_it(change, options):
    body = "x = self.off(self.t[i]) if self.off else self.t[i]\nreturn x, self.ints[i], self.encoded['ids'][i]"

    def between(loader, epoch, step):
        if (epoch, step) == (0, 0):
            CHANGES[change](loader.dataset)

    assert_parity(
        lambda: dict(dataset=define(body, **contents()), batch_size=8, **options),
        between=between,
        level="full",
    )


def test_a_replaced_method_is_seen_without_workers():
    def between(loader, epoch, step):
        if step == 1:
            type(loader.dataset).__getitem__ = lambda self, i: -i

    assert_parity(lambda: dict(dataset=define("return i"), batch_size=8), between=between)


KEYS = st.sampled_from(
    [
        *("i", "i", "i", "-i", "i - 30", "i * 4", "min(i + 2, 9)", "i // 2 % 5", "self.order[i]"),
        *("i : i + 3", "i : i + self.n", "i - 2 : i + 2", "i * 3 : i * 3 + 5", "i : 2 * i + 1"),
        *(
            "i, 0",
            "i, :1",
            "i : i + 2, 0",
            "i : i + 2, :-1",
            "i, [0]",
            "i, (0, 1)",
            "i / 1",
            "self.ints[i]",
            "self.labels[i]",
            "self.scalars[i]",
            "2",
            "[i]",
        ),
    ]
)
HOLDERS = [name for name, value in contents().items() if hasattr(value, "__len__")]
READS = st.builds("self.{}[{}]".format, st.sampled_from(HOLDERS), KEYS) | st.sampled_from(
    ["i", "self.n", "self.mean"]
)
TORCH = st.sampled_from(["float32", "float64", "int64", "uint8", "bool", "float16"])
NUMPY = st.sampled_from(["np.float32", "np.int64", "'uint8'", "float", "bool", "np.float16"])
WRAPPERS = (
    st.sampled_from(
        [
            *("torch.tensor({})", "torch.as_tensor({})", "torch.from_numpy({})", "np.array({})"),
            *("torch.FloatTensor([{}])", "torch.LongTensor([{}])", "torch.tensor([{}, 1])"),
            *("torch.LongTensor(np.array([{0}, {0}]))", "torch.DoubleTensor(({}).reshape(1, -1))"),
            *("({}).float()", "({}).long()", "({}).half()", "({}).item()", "({}).view(-1)"),
            *("({}).reshape(-1, 1)", "({}).flatten()", "({}).squeeze()", "({}).unsqueeze(0)"),
            *("({}).permute(1, 0)", "({}).clone()", "({})[0]", "({})[1:]", "({})[::-1]"),
            *(
                "({})[:, 1]",
                "({})[[0]]",
                "({})[[0, 1]]",
                "({})[0, 1]",
                "torch.tensor({}, torch.int64)",
                "({}).float(dtype=torch.int32)",
                "({}).permute()",
                "({}).values()",
                "({}).keys()",
                "int({})",
                "float({})",
                "str({})",
                "len({})",
                "({}) / 255",
                "1 - ({})",
            ),
            *(
                "({}) * 0.1",
                "3 / ({})",
                "({}) + 300",
                "({}) // 2",
                "({}) - self.mean",
                "({}).sum()",
            ),
            *("({}) > 3", "({}) == 'word3'", "({}) in self.ints", "({}) is None", "not ({})"),
            *("({}) if i % 2 else 7", "2 if ({}) or i > 5 else 3", "'%s-%d' % ({}, i)"),
            *("({}).split('r')", "self.named.get({})", "self.ints.index({})", "({}).name"),
            *("({}) * np.float32(2)", "({}) + torch.rand(1)", "({}) if self.n else 0", "f'{{{}}}'"),
        ]
    )
    | st.builds("torch.tensor({{}}, dtype=torch.{})".format, TORCH)
    | st.builds("({{}}).to(torch.{})".format, TORCH)
    | st.builds("({{}}).astype({})".format, NUMPY)
    | st.builds("np.array({{}}, dtype={})".format, NUMPY)
)
EXPRESSIONS = st.recursive(
    READS,
    lambda inner: (
        st.builds(str.format, WRAPPERS, inner)
        | st.builds(str.format, WRAPPERS, inner)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from("+-*/"), inner)
    ),
    max_leaves=2,
)
FORMS = st.sampled_from(
    [
        "return {}",
        "x = {}\nreturn x, [i, x]",
        "d = {{'i': i}}\ne = d\ne['x'] = {}\nreturn d",
        "x, y = {}\nreturn y, x",
        "return {{k: {} for k in ('a', 'b')}}",
        "xs = []\nfor k in range(2):\n    xs.append({})\n    i += k\nreturn xs",
    ]
)


WORKERS = st.sampled_from([0] * 24 + [1])


def test_generated_programs_equal_torch():
    compiled = []

    @settings(max_examples=400)
    @given(FORMS, EXPRESSIONS, WORKERS, st.sampled_from([list, list, np.array]))
    def check(form, expression, workers, order):
        body, held = form.format(expression), contents()

        def arguments():
            sampler = order(range(SIZE))
            return dict(
                dataset=define(body, **held), batch_size=12, num_workers=workers, sampler=sampler
            )

        def count(loader, epoch, step):
            if step == 2 and isinstance(loader, stoker.DataLoader):
                compiled.append(loader.stats().compiled_batches)

        assert_parity(arguments, [None], count)

    check()
    assert compiled.count(2) >= 80
