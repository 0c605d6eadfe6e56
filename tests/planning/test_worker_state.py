"""A bound plan sees what torch's forked workers see: shared memory, and no other later change."""

import contextlib
import mmap

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import datasets, transforms

import stoker
from tests.helpers import assert_same, seed_everything
from tests.planning.programs.notebook import SIZE, define
from tests.planning.vision.samples import cifar, in_memory, noise

pytestmark = [
    pytest.mark.parity,
    pytest.mark.filterwarnings("ignore:.* since the persistent workers"),
]


def second_epoch(loader_class, make, change, batch_size, level):
    seed_everything(0)
    dataset, subject = make()
    loader = loader_class(dataset, batch_size, num_workers=1, persistent_workers=True)
    if loader_class is stoker.DataLoader:
        # A plan for a user's class is bound for small batches too, and runs them as written.
        assert loader.explain().level == (level if batch_size >= 8 else "none"), loader.explain()
    list(loader)
    with contextlib.ExitStack() as undo:
        change(subject, undo)
        return list(loader)


def check(make, change, batch_size=8, level="full"):
    expected = second_epoch(data.DataLoader, make, change, batch_size, level)
    assert_same(second_epoch(stoker.DataLoader, make, change, batch_size, level), expected)


@pytest.fixture
def on_threads(monkeypatch):
    monkeypatch.setattr("stoker.runtime.execution_plan.MIN_BYTES_FOR_THREADS", 0)


def mapped(values):
    array = np.frombuffer(mmap.mmap(-1, values.nbytes), values.dtype)
    array[:] = values
    return array


MEMORY = {
    "shared tensor": lambda values: torch.tensor(values).share_memory_(),
    "its array": lambda values: torch.tensor(values).share_memory_().numpy(),
    "mapped array": mapped,
    "its tensor": lambda values: torch.from_numpy(mapped(values)),
    "private tensor": torch.tensor,
    "private array": np.copy,
    "tensor of that": torch.from_numpy,
}


def add_one(values, undo):
    values += 1


@pytest.mark.parametrize("memory", MEMORY)
@pytest.mark.parametrize("use", ["labels", "table indices", "image indices"])
def test_only_shared_memory_stays_live(use, memory):
    def make():
        values = MEMORY[memory](np.arange(9))
        images = in_memory(datasets.MNIST, transforms.ToTensor(), count=10 - (use == "labels"))
        if use == "labels":
            images.targets = values
            return data.Subset(images, range(9)), values
        inner = images if use == "image indices" else data.TensorDataset(torch.arange(10.0))
        return data.Subset(inner, values), values

    check(make, add_one)


def test_shared_indices_of_an_own_class_stay_live():
    def make():
        chosen = mapped(np.arange(16))
        return data.Subset(define("return self.x[i]", x=np.eye(SIZE)), chosen), chosen

    check(make, add_one)


def own_images(transform, label="i", **fields):
    body = f"return self.transform(Image.fromarray(self.x[i])), {label}"
    fields |= {"x": noise(SIZE, 8, 8, 3), "transform": transform}
    return define(body, names={"Image": Image}, **fields)


@pytest.mark.parametrize("dataset_of", [cifar, own_images])
def test_a_transform_that_reads_shared_memory_runs_in_processes(dataset_of):
    def make():
        mean = torch.zeros(3).share_memory_()
        steps = [transforms.ToTensor(), transforms.Normalize(mean, [1, 1, 1])]
        return dataset_of(transforms.Compose(steps)), mean

    check(make, add_one, level="partial")
    assert "shared memory" in str(stoker.DataLoader(make()[0]).explain())


def double_precision(dataset, undo):
    undo.callback(torch.set_default_dtype, torch.float32)
    torch.set_default_dtype(torch.float64)


def function_mode(dataset, undo):
    mode = torch.overrides.BaseTorchFunctionMode
    negated = lambda self, f, _, a=(), k=None: -f(*a) if f is torch.tensor else f(*a, **k or {})  # noqa: E731
    undo.enter_context(type("Negating", (mode,), {"__torch_function__": negated})())


def patching(change):
    return lambda dataset, undo: change(undo.enter_context(pytest.MonkeyPatch.context()), dataset)


CHANGES = {
    "dtype": double_precision,
    "function mode": function_mode,
    "collation": patching(lambda p, d: p.setitem(default_collate_fn_map, int, lambda b, **_: 0)),
    "function": patching(lambda p, d: p.setattr(torch.Tensor, "float", torch.Tensor.double)),
    "method": patching(lambda p, d: p.setattr(type(d), "__getitem__", lambda self, i: 0)),
    "global": patching(lambda p, d: p.setitem(type(d).__getitem__.__globals__, "SCALE", 5)),
    "attribute": patching(lambda p, d: p.setattr(d, "floats", [0.0] * SIZE)),
}


def numbers():
    body = """
        floats = torch.tensor(self.floats[i]), torch.Tensor([self.floats[i]]), torch.tensor([1.5])
        ints = self.t[i] / SCALE, 2 / self.t[i], self.t[i] * 0.1, self.t[i].float()
        return floats, ints, self.labels[i]
    """
    fields = dict(floats=[n / 7 for n in range(SIZE)], t=torch.arange(SIZE), labels=[1] * SIZE)
    dataset = define(body, names={"SCALE": 3}, **fields)
    return dataset, dataset


@pytest.mark.parametrize("batch_size", [12, 3], ids=["compiled", "as written"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_not_seen(change, batch_size):
    check(numbers, CHANGES[change], batch_size)


@pytest.mark.parametrize("batch_size", [12, 3])
@pytest.mark.parametrize("change", ["dtype", "collation", "method", "global"])
def test_a_later_change_is_not_seen_on_threads(change, batch_size, on_threads):
    check(numbers, CHANGES[change], batch_size)


def mixed():
    """Numbers of two types are never compiled."""
    dataset = define("return torch.tensor(self.x[i])", x=[0.5, 1] * (SIZE // 2))
    return dataset, dataset


def test_a_refused_batch_keeps_the_default_dtype():
    check(mixed, double_precision)


def test_a_thread_that_cannot_keep_the_default_dtype_says_so(on_threads):
    with pytest.warns(stoker.DataWarning, match="default dtype.* was changed after"):
        second_epoch(stoker.DataLoader, mixed, double_precision, 8, "full")


def set_chance(dataset, undo):
    dataset.transform.transforms[0].p = 1


@pytest.mark.parametrize("labels", [[0.5, 0.5], [0.5, 1]], ids=["compiled", "as written"])
def test_a_transform_is_used_as_it_was_bound(labels):
    def make():
        steps = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])
        dataset = own_images(steps, "torch.tensor(self.y[i])", y=labels * SIZE)
        return dataset, dataset

    check(make, set_chance)


@pytest.mark.parametrize("change", ["dtype", "collation", "open"])
def test_a_later_change_is_not_seen_by_a_folder(change, tmp_path):
    (tmp_path / "class").mkdir()
    for number in range(4):
        Image.fromarray(noise(5, 5, 3, seed=number)).save(tmp_path / "class" / f"{number}.png")
    changes = CHANGES | {"open": patching(lambda p, d: p.setattr(Image, "open", None))}
    check(lambda: (datasets.ImageFolder(tmp_path, transforms.ToTensor()), None), changes[change])
