"""Plans hold no reference cycles, and their cost does not grow with a dataset's parts."""

import gc
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms

import stoker
from stoker.fetching.config import FetchSpec
from stoker.fetching.sample_loop import SampleLoop
from stoker.planning.planner import Planner
from stoker.planning.shared_memory import as_forked
from stoker.transport.pool import Pool
from tests.helpers import assert_parity
from tests.planning.programs.notebook import SIZE, define
from tests.planning.vision.samples import cifar, noise, write_photos


def steps(*more):
    return transforms.Compose([transforms.RandomResizedCrop(6), *more, transforms.ToTensor()])


def own_images(*more):
    body = "return {'x': [self.transform(Image.fromarray(self.x[i]))], 'i': i}"
    return define(body, names={"Image": Image}, x=noise(SIZE, 8, 8), transform=steps(*more))


DATASETS = {
    "table": lambda root: data.TensorDataset(torch.rand(9)) + data.TensorDataset(torch.rand(9)),
    "arrays": lambda root: data.Subset(define("return self.x[i]", x=np.eye(SIZE)), range(9)),
    "frame": lambda root: define("return self.x.iloc[i].values", x=pd.DataFrame(np.eye(SIZE))),
    "refused batch": lambda root: define("return torch.tensor(self.x[i])", x=[0.5, 1] * SIZE),
    "no plan": lambda root: define("return sorted([i])"),
    "own images": lambda root: own_images(),
    "own transform": lambda root: own_images(lambda image: image),
    "helper": lambda root: define("return self.f(i)", "def f(self, i): return i"),
    "calls": lambda root: cifar(lambda image, step=steps(): [step(image), step(image)]),  # noqa: B008
    "cifar": lambda root: cifar(transforms.ToTensor()),
    "own step": lambda root: cifar(steps(lambda image: image)) + cifar(steps()),
    "folder": lambda root: datasets.ImageFolder(write_photos(root), steps()),
}


def recipe_of(dataset):
    return FetchSpec(dataset, data.default_collate, batched=True, drop_last=False)


def tensors_in(batch):
    if isinstance(batch, dict | list):
        members = batch.values() if isinstance(batch, dict) else batch
        return [tensor for member in members for tensor in tensors_in(member)]
    return [batch]


def references_after_a_batch(dataset, bound):
    made = [dataset]
    if not isinstance(plan := Planner().plan(recipe_of(dataset), None), str):
        is_bound = bound and plan.level == "full" and plan.can_be_bound
        plan = plan.bound(as_forked) if is_bound else plan
        reader = SampleLoop(dataset)
        reader.begin([*range(8)], None)
        fetch = plan.fetcher(Pool(), torch.Generator() if is_bound else None, reader)
        made += tensors_in(fetch([*range(8)]))
        made += [plan, plan._spec.dataset]
    return list(map(weakref.ref, made))


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("name", DATASETS)
def test_a_plan_frees_its_dataset_and_batches_without_the_collector(name, bound, tmp_path):
    references_after_a_batch(DATASETS[name](tmp_path), bound)  # Numba's compiler has cycles.
    gc.disable()
    try:
        references = references_after_a_batch(DATASETS[name](tmp_path), bound)
        assert [reference() for reference in references if reference() is not None] == []
    finally:
        gc.enable()
    assert (len(references) == 1) == (name == "no plan")


def calls_in(function):
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls.count("call")


@pytest.mark.parametrize("name", ["table", "arrays", "folder"])
def test_planning_does_not_visit_a_great_many_parts(name, tmp_path):
    part = DATASETS[name](tmp_path)
    flat = data.ConcatDataset([part] * 10_000)
    nested = data.ConcatDataset([data.ConcatDataset([part] * 100)] * 100)
    for dataset in (flat, data.Subset(nested, range(9)), data.StackDataset(flat)):
        Planner().plan(recipe_of(dataset), None)  # Abstract classes' caches are filled.
        assert calls_in(lambda: Planner().plan(recipe_of(dataset), None)) < 200  # noqa: B023
        assert "over 1,024 parts" in Planner().plan(recipe_of(dataset), None)


@pytest.mark.parametrize(("rows", "level"), [(2, "none"), (256, "full")])
def test_many_parts_are_planned_if_they_are_large(rows, level):
    dataset = data.ConcatDataset([data.TensorDataset(torch.rand(rows)) for _ in range(70)])
    assert_parity(lambda: dict(dataset=dataset, batch_size=64), [3], level=level)


@pytest.mark.parametrize(("files", "level"), [(7, "none"), (8, "full")])
def test_many_folders_are_planned_if_each_has_a_few_files(tmp_path, files, level):
    folder = datasets.ImageFolder(write_photos(tmp_path, files), transforms.ToTensor())
    assert_parity(lambda: dict(dataset=data.ConcatDataset([folder] * 70)), [3], level=level)


def test_a_batch_checks_only_the_parts_that_it_reads():
    def calls_a_batch(parts):
        dataset = data.ConcatDataset([cifar(transforms.ToTensor()) for _ in range(parts)])
        batches = iter(stoker.DataLoader(dataset, 2))
        next(batches)
        return calls_in(lambda: next(batches))

    assert calls_a_batch(60) < calls_a_batch(20) + 40


def test_a_change_to_one_of_many_parts_is_seen():
    def arguments():
        parts = [cifar(transforms.Compose([transforms.ToTensor()]), count=2) for _ in range(20)]
        return dict(dataset=data.ConcatDataset(parts), batch_size=8)

    def between(loader, epoch, step):
        if step == 1:
            loader.dataset.datasets[5].transform.transforms.append(torch.neg)
            loader.dataset.datasets[6].target_transform = lambda label: label + 3
            loader.dataset.datasets[9] = [(torch.zeros(3, 12, 10), 7)] * 2

    assert_parity(arguments, [None], between, level="full")
