"""`prepare`: from every `save_state` of a run, another run reaches the same weights."""

import itertools
import random

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import DataLoaderShard

import stoker
from stoker.integrations.accelerate import prepare
from tests.helpers import Computed, Stream, assert_same, seed_everything
from tests.integration.ranks import on_two_ranks
from tests.integration.toys import KEPT, Augmented, Network, Rows, shuffled, to_resume_from


class Run:
    """A loop as Accelerate's manual has it, with a validation after each epoch."""

    def __init__(
        self, make, seed, prepare=prepare, *, sets_epoch=False, checker=(), **configuration
    ):
        configuration = DataLoaderConfiguration(**configuration)
        self.accelerator = Accelerator(cpu=True, dataloader_config=configuration)
        seed_everything(seed + 10 * self.accelerator.process_index)
        network = Network()
        optimiser = torch.optim.SGD(network.parameters(), 0.02, momentum=0.9)
        loaders = make(), stoker.DataLoader(Augmented(4), 2, **dict(checker))
        prepared = prepare(self.accelerator, network, optimiser, *loaders)
        self.network, self.optimiser, self.loader, self.checker = prepared
        self.sets_epoch, self.saved = sets_epoch, []

    def train(self, folder=None, checkpoint=None):
        path, first = checkpoint or (None, 0)
        if path:
            self.accelerator.load_state(path)
        for epoch in range(first, 3):
            if self.sets_epoch:
                self.loader.set_epoch(epoch)
            for batch in self.loader:
                self.optimiser.zero_grad()
                self.accelerator.backward(self.network(**batch)["loss"])
                self.optimiser.step()
                self.save(folder, epoch)
            with torch.no_grad():
                for batch in self.checker:
                    self.network(**batch)
            self.save(folder, epoch + 1)
        assert all(weights.isfinite().all() for weights in self.network.parameters())
        return dict(self.network.state_dict())

    def save(self, folder, epoch):
        if folder is not None:
            self.saved.append((path := folder / str(len(self.saved)), epoch))
            self.accelerator.save_state(path)
            self.accelerator.wait_for_everyone()


def rows(**options):
    return stoker.DataLoader(Rows(), 3, **options)


RUNS = {
    "no workers": (shuffled, {}),
    "workers": (lambda: shuffled(num_workers=2), {"sets_epoch": True}),
    "persistent workers": (lambda: shuffled(**KEPT), {"checker": KEPT}),
    "seed": (lambda: shuffled(seed=3), {}),
    "seed, set_epoch": (lambda: shuffled(seed=3), {"sets_epoch": True}),
    "auto": (lambda: shuffled(num_workers="auto"), {}),
    "generator": (lambda: shuffled(generator=torch.Generator().manual_seed(1)), {}),
    "seedable": (shuffled, {"use_seedable_sampler": True, "data_seed": 4}),
    "split": (shuffled, {"split_batches": True}),
    "dispatched": (lambda: shuffled(18), {"dispatch_batches": True}),
    "stream": (rows, {}),
    "stream, workers": (lambda: rows(num_workers=2), {"sets_epoch": True}),
}


def assert_resumes(name, folder):
    make, options = RUNS[name]
    expected = (run := Run(make, 0, **options)).train(folder)
    assert len(run.saved) >= 9
    assert run.accelerator.process_index or run.loader.base_dataloader.stats().samples
    for checkpoint in to_resume_from(run.saved, all_of_them=name in ("no workers", "stream")):
        resumed = Run(make, 1, **options).train(checkpoint=checkpoint)
        assert_same(resumed, expected, f"{name} from {checkpoint[0].name}")


def assert_gives_torch_s_numbers(dataset, **options):
    def train(kind, prepare):
        run = Run(lambda: kind(dataset(), 4, **options), 0, prepare)
        return run.train()

    stock = train(torch.utils.data.DataLoader, Accelerator.prepare)
    assert_same(train(stoker.DataLoader, prepare), stock)
    assert_same(train(stoker.DataLoader, Accelerator.prepare), stock)
    assert_same(train(torch.utils.data.DataLoader, prepare), stock)


@pytest.mark.parametrize("name", RUNS)
def test_every_checkpoint_resumes_to_the_same_weights(name, tmp_path):
    assert_resumes(name, tmp_path)


@pytest.mark.parametrize("name", ["no workers", "stream"])
def test_a_resumed_run_saves_checkpoints_that_resume(name, tmp_path):
    (make, options), checkpoint = RUNS[name], None
    expected = Run(make, 0, **options).train()
    for number in itertools.count():
        run = Run(make, number, **options)
        assert_same(run.train(tmp_path / str(number), checkpoint), expected)
        if not run.saved:
            break
        checkpoint = run.saved[0]
    assert number > 12


def test_the_numbers_are_those_of_torch_s_loader():
    assert_gives_torch_s_numbers(Augmented, shuffle=True, num_workers=2)
    assert_gives_torch_s_numbers(Rows)


def test_the_options_are_kept():
    options = {"seed": 1, "skip_errors": 1, "concurrency": 2}
    failing = Computed(4, lambda index: index // (index != 2))
    loader = prepare(Accelerator(cpu=True), stoker.DataLoader(failing, 4, **options))
    assert [batch.tolist() for batch in loader] == [[0, 1, 3]]
    assert {name: getattr(loader, name) for name in options} == options
    assert loader.stats().skipped == [2]


def test_the_options_of_install_are_kept():
    stoker.install(skip_errors=1)
    try:
        failing = torch.utils.data.DataLoader(Computed(3, lambda index: 2 // index), 3)
        assert [batch.tolist() for batch in prepare(Accelerator(cpu=True), failing)] == [[2, 1]]
    finally:
        stoker.uninstall()


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("a", "a", [[1, 2]]),  # Saved after a break, as when a job is pre-empted.
        ("ab", "ab", [[0, 1, 2], [0, 1, 2]]),  # Both had been capped.
        ("ba", "ab", [[1, 2], [0, 1, 2]]),  # A look at the other, and then training.
    ],
)
def test_a_pass_that_was_left_is_over_once_another_loader_delivers(
    before, after, expected, tmp_path
):
    def start():
        made = [stoker.DataLoader(range(3)) for _ in "ab"]
        prepared = prepare(accelerator := Accelerator(cpu=True), *made)
        return accelerator, dict(zip("ab", prepared, strict=True))

    accelerator, loaders = start()
    for name in before:
        next(iter(loaders[name]))
    accelerator.save_state(tmp_path)
    accelerator, loaders = start()
    accelerator.load_state(tmp_path)
    assert [list(map(int, loaders[name])) for name in after] == expected


def test_loaders_that_were_left_together_go_on_together(tmp_path):
    made = [stoker.DataLoader(range(3)) for _ in "ab"]
    loaders = prepare(accelerator := Accelerator(cpu=True), *made)
    next(zip(*loaders, strict=True))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert [(int(a), int(b)) for a, b in zip(*loaders, strict=True)] == [(1, 1), (2, 2)]


def test_what_cannot_be_exact_says_so(tmp_path):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    network, loader = prepare(accelerator, Network(), shuffled())
    next(batches := iter(loader))
    with accelerator.accumulate(network):
        accelerator.save_state(tmp_path)
    batches.close()
    with pytest.warns(stoker.DataWarning, match="between two optimiser steps"):
        accelerator.load_state(tmp_path)
    prepare(accelerator := Accelerator(cpu=True), Network())
    accelerator.load_state(tmp_path)
    with pytest.warns(stoker.DataWarning, match="loaded before this loader was prepared"):
        prepare(accelerator, shuffled())


def test_a_seed_decides_the_data():
    def epochs(process_seed):
        seed_everything(process_seed)
        loader = prepare(Accelerator(cpu=True), shuffled(seed=3))
        return [list(loader), list(loader)]

    assert_same(first := epochs(0), epochs(1))
    assert not torch.equal(first[0][0]["x"], first[1][0]["x"])


@pytest.mark.parametrize("dispatches", [False, True])
def test_skipping_after_a_load_is_refused(dispatches, tmp_path):
    (run := Run(shuffled, 0, dispatch_batches=dispatches)).train(tmp_path)
    assert len([*run.accelerator.skip_first_batches(run.loader, 1)]) == 3
    run.accelerator.load_state(run.saved[1][0])
    with pytest.raises(RuntimeError, match="Iterate it as it is"):
        run.accelerator.skip_first_batches(run.loader, 2)
    assert (len(run.loader.dataset), run.loader.num_workers) == (14, 0)
    assert len([*run.loader]) == 2


def test_a_release_that_lacks_a_name_is_refused():
    loader = (accelerator := Accelerator(cpu=True)).prepare(shuffled())
    del loader.rng_types
    with pytest.raises(RuntimeError, match=r"accelerate \d.*DataLoaderShard has no `rng_types`"):
        prepare(accelerator, loader)


@pytest.mark.parametrize("reader", [iter, list])
def test_a_release_that_reads_ahead_otherwise_is_refused(reader, monkeypatch):
    monkeypatch.setattr(DataLoaderShard, "__iter__", lambda self: reader(self.base_dataloader))
    with pytest.raises(RuntimeError, match=r"had read [14] batches at its first step, and not 2"):
        next(iter(prepare(Accelerator(cpu=True), shuffled())))


def test_checkpoints_that_do_not_fit(tmp_path):
    (run := Run(shuffled, 0)).train(tmp_path)
    file = (folder := run.saved[1][0]) / "stoker_0.pt"
    with pytest.raises(stoker.StateError, match="length: 14"):
        Run(lambda: shuffled(15), 0).accelerator.load_state(folder)
    prepare(accelerator := Run(shuffled, 0).accelerator, shuffled())
    with pytest.raises(stoker.StateError, match="2 prepared loaders, and this run has 3"):
        accelerator.load_state(folder)
    saved = torch.load(file, weights_only=True)
    for change, words in (({"ranks": 2}, "on 2 ranks"), ({"format_version": 2}, "Upgrade")):
        torch.save(saved | change, file)
        with pytest.raises(stoker.StateError, match=words):
            run.accelerator.load_state(folder)
    file.write_text("damaged")
    with pytest.raises(stoker.StateError, match=r"stoker_0\.pt cannot be read"):
        run.accelerator.load_state(folder)
    file.unlink()
    with pytest.warns(stoker.DataWarning, match="saved without Stoker's adapter"):
        run.accelerator.load_state(folder)


def on_a_rank(folder):
    for name in RUNS:
        assert_resumes(name, folder / name)
    assert_gives_torch_s_numbers(Augmented, shuffle=True, num_workers=1)
    assert_gives_torch_s_numbers(Rows)
    test_a_seed_decides_the_data()
    for options in ({}, {"seed": 1}, {"num_workers": "auto"}):
        run = Run(lambda options=options: stoker.DataLoader(range(16), 4, True, **options), 0)
        assert sorted(run.accelerator.gather(torch.cat([*run.loader])).tolist()) == [*range(16)]
    stream = Stream(lambda worker: random.sample(range(16), 16))
    for workers in (0, 1):
        loader = stoker.DataLoader(stream, 4, num_workers=workers, seed=1)
        run = Run(lambda loader=loader: loader, 0, dispatch_batches=False)
        assert sorted(run.accelerator.gather(torch.cat([*run.loader])).tolist()) == [*range(16)]


@pytest.mark.ranks
def test_on_two_ranks(tmp_path):
    on_two_ranks(on_a_rank, tmp_path)
