"""`ExactResume`: from every checkpoint of a run, another run reaches the same weights."""

import inspect
import itertools
import logging
import os

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.utilities import CombinedLoader

import stoker
from stoker.integrations.lightning import ExactResume
from stoker.loader.autotuner import AutoWorkerCount
from tests.helpers import Computed, assert_same, seed_everything
from tests.integration.ranks import on_two_ranks
from tests.integration.toys import (
    KEPT,
    Augmented,
    Network,
    Rows,
    augmented,
    shuffled,
    to_resume_from,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end")
# Lightning takes this keyword from 2.6 on.
TAKES_WEIGHTS_ONLY = "weights_only" in inspect.signature(lightning.Trainer.fit).parameters


def module(package=lightning):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch):
            batches = batch if isinstance(batch, list) else [batch]
            loss = sum(self.network(**each)["loss"] for each in batches if each is not None)
            self.log("watched", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=1)
            return loss

        def validation_step(self, batch):
            self.log("checked", self.network(**batch)["loss"], batch_size=1)

        def on_train_epoch_start(self):
            self.network.layers[1].p = torch.rand(()).item() / 2  # Not in a checkpoint.
            self.network.layers[0].bias.data *= 0.9  # In one.
            self.optimizers().param_groups[0]["momentum"] *= 0.9
            if isinstance(rows := getattr(self.trainer.train_dataloader, "dataset", None), Rows):
                rows.set_epoch(self.current_epoch)

        def configure_optimizers(self):
            optimiser = torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)
            schedulers = torch.optim.lr_scheduler
            plateau = schedulers.ReduceLROnPlateau(optimiser, factor=0.5, patience=0)
            return [optimiser], [
                {"scheduler": schedulers.ExponentialLR(optimiser, 0.9), "interval": "epoch"},
                {"scheduler": schedulers.ExponentialLR(optimiser, 0.99), "interval": "step"},
                {"scheduler": plateau, "monitor": "watched"},
            ]

    return Module()


def saver(folder, saved, hooks=HOOKS, package=lightning):
    def save(self, trainer, *arguments):
        if not trainer.sanity_checking and trainer.global_step:
            saved.append(path := folder / f"{len(saved)}.ckpt")
            trainer.save_checkpoint(path, weights_only=False)

    base = getattr(package, "pytorch", package).callbacks.Checkpoint
    return type("Saver", (base,), dict.fromkeys(hooks, save))()


def fit(make, seed, callbacks=(), checkpoint=None, package=lightning, **options):
    seed_everything(seed + 10 * int(os.environ.get("RANK", 0)))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = quiet | {"max_epochs": 3, "enable_checkpointing": bool(callbacks)} | options
    trainer = package.Trainer(accelerator="cpu", callbacks=[ExactResume(), *callbacks], **options)
    source = {"ckpt_path": checkpoint} | ({"weights_only": True} if TAKES_WEIGHTS_ONLY else {})
    if "reload_dataloaders_every_n_epochs" in options:
        (model := module(package)).train_dataloader = make
        trainer.fit(model, **source)
    else:
        loaders = made if isinstance(made := make(), tuple) else (made,)
        trainer.fit(model := module(package), *loaders, **source)
    assert all(weights.isfinite().all() for weights in model.parameters())
    return trainer, [trainer.global_step, trainer.current_epoch, dict(model.state_dict())]


def checker(kind=stoker.DataLoader, **options):
    return kind(Augmented(4), 2, **options)


class PrivateEpoch(stoker.Sampler):
    _epoch = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __len__(self):
        return 14

    def __iter__(self):
        return ((index + 3 * self._epoch) % 14 for index in range(14))


RUNS = {
    "no workers": (shuffled, {"enable_progress_bar": True}),
    "validation": (lambda: (shuffled(), checker()), {}),
    "workers, validation": (lambda: (shuffled(num_workers=2), checker()), {}),
    "persistent workers": (
        lambda: (shuffled(**KEPT), checker(torch.utils.data.DataLoader, **KEPT)),
        {},
    ),
    "seed": (lambda: (shuffled(seed=3), checker()), {"val_check_interval": 2}),
    "auto": (lambda: shuffled(num_workers="auto"), {}),
    "generator": (lambda: shuffled(12, generator=torch.Generator().manual_seed(1)), {}),
    "own sampler": (lambda: stoker.DataLoader(Augmented(), 4, sampler=PrivateEpoch()), {}),
    "limits": (lambda: (shuffled(), checker()), {"limit_train_batches": 3, "max_steps": 8}),
    "rare validation": (lambda: (shuffled(), checker(**KEPT)), {"check_val_every_n_epoch": 2}),
    "stream": (lambda: (stoker.DataLoader(Rows(), 4), checker()), {}),
    "stream, workers": (lambda: stoker.DataLoader(Rows(), 4, num_workers=2), {}),
    "cycled": (lambda: [stoker.DataLoader(Rows(), 4), shuffled(6)], {}),
    "max_size": (lambda: CombinedLoader([shuffled(), shuffled(6, seed=1)], "max_size"), {}),
    "reloaded": (lambda: shuffled(seed=1), {"reload_dataloaders_every_n_epochs": 2}),
}


def assert_resumes(name, folder, **more):
    make, options, saved = RUNS[name][0], RUNS[name][1] | more, []
    _, expected = fit(make, 0, [saver(folder, saved)], **options)
    assert len(saved) > 10
    for path in to_resume_from(saved, all_of_them=name in ("validation", "stream")):
        resumed = fit(make, 1, checkpoint=path, **options)[1]
        assert_same(resumed[2], expected[2], f"{name} from {path.name}")
        assert resumed[0] == expected[0]


@pytest.mark.parametrize("name", RUNS)
def test_every_checkpoint_resumes_to_the_same_weights(name, tmp_path):
    assert_resumes(name, tmp_path)


@pytest.mark.parametrize("name", ["validation", "stream"])
def test_a_resumed_run_saves_checkpoints_that_resume(name, tmp_path):
    make, path = RUNS[name][0], None
    _, expected = fit(make, 0)
    for run in itertools.count():
        (folder := tmp_path / str(run)).mkdir()
        hooks = HOOKS[1:]
        _, reached = fit(make, run, [saver(folder, saved := [], hooks)], path)
        assert_same(reached, expected)
        if not saved:
            break
        path = saved[0]
    assert run > 12


@pytest.mark.parametrize("steps", [4, 6])
@pytest.mark.parametrize("name", ["no workers", "stream"])
def test_a_run_that_was_cut_short_goes_on_as_a_longer_one(name, steps, tmp_path):
    make = RUNS[name][0]
    trainer, _ = fit(make, 0, max_steps=steps)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt", weights_only=False)
    assert_same(fit(make, 1, checkpoint=path)[1], fit(make, 0)[1])


@pytest.mark.parametrize("name", ["validation", "persistent workers", "stream"])
def test_the_validation_that_a_stop_adds_leaves_no_draws(name, tmp_path):
    stopper = lightning.Callback()
    stopper.on_train_batch_end = lambda t, *_: setattr(t, "should_stop", t.global_step == 2)
    saved, make = [], RUNS[name][0]
    fit(make, 0, [stopper, saver(tmp_path, saved, HOOKS[2:])])
    assert len(saved) == 2
    for path in saved:
        assert_same(fit(make, 1, checkpoint=path, max_epochs=2)[1], fit(make, 0, max_epochs=2)[1])


def test_an_accumulation_that_a_callback_sets_and_its_checkpoints(tmp_path):
    def callbacks(folder):
        steps = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        return [GradientAccumulationScheduler({1: 2}), steps]

    expected = fit(shuffled, 0, callbacks(tmp_path))[1]
    (path := tmp_path / "step=5.ckpt").rename(start := tmp_path / "start")
    assert_same(fit(shuffled, 1, callbacks(tmp_path), start)[1], expected)
    assert not path.exists()


def test_a_dataset_that_a_hook_deals_anew(tmp_path):
    def deal(trainer, model):
        trainer.train_dataloader.dataset.indices = torch.randperm(14)[:12].tolist()

    (dealer := lightning.Callback()).on_train_epoch_start = deal
    for workers in (0, 1):

        def make(workers=workers):
            return stoker.DataLoader(stoker.Subset(Augmented(), range(12)), 4, num_workers=workers)

        steps = saver(tmp_path, saved := [], ["on_train_batch_end"])
        expected = fit(make, 0, [dealer, steps], max_epochs=2)[1]
        for path in saved:
            options = {"max_epochs": 2, "enable_checkpointing": False}
            assert_same(fit(make, 1, [dealer], path, **options)[1], expected)


def test_an_epoch_s_end_that_needs_its_steps_is_passed_over_after_the_last_batch(tmp_path):
    def stacker():
        callback, losses = lightning.Callback(), []
        callback.on_train_batch_end = lambda trainer, model, out, *_: losses.append(out["loss"])
        callback.on_train_epoch_end = lambda *_: torch.stack(losses)
        return callback

    expected = fit(shuffled, 0, [stacker(), saver(tmp_path, saved := [], HOOKS[1:2])])[1]
    with pytest.warns(stoker.DataWarning, match="last batch.* non-empty TensorList"):
        reached = fit(shuffled, 1, [stacker()], saved[3], enable_checkpointing=False)[1]
    assert reached[:2] == expected[:2]


def test_a_checkpoint_after_a_failed_batch_says_so(tmp_path):
    def make(bad):
        return stoker.DataLoader(Computed(14, lambda i: augmented(i // (i != bad))), 4)

    with pytest.raises(ZeroDivisionError):
        fit(lambda: make(9), 0, [OnExceptionCheckpoint(tmp_path, "failed")])
    with pytest.warns(stoker.DataWarning, match="a batch had failed to load"):
        fit(lambda: make(None), 0, checkpoint=tmp_path / "failed.ckpt")


def test_the_callback_leaves_the_numbers_of_torch_s_loader(tmp_path):
    seed_everything(0)
    loader = torch.utils.data.DataLoader(Augmented(), 4, shuffle=True)
    plain = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
    plain.fit(model := module(), loader, checker(torch.utils.data.DataLoader))
    trainer, reached = fit(lambda: (shuffled(), checker()), 0, [saver(tmp_path, [])])
    assert_same(reached[2], dict(model.state_dict()))
    assert trainer.train_dataloader.stats().samples == 14


def test_loaders_that_are_made_anew_do_not_repeat_their_epoch():
    anew = fit(lambda: shuffled(seed=1), 0, reload_dataloaders_every_n_epochs=1)[1]
    assert_same(anew, fit(lambda: shuffled(seed=1), 0)[1])


def test_the_package_s_other_name_and_an_installed_loader(tmp_path):
    def make():
        return torch.utils.data.DataLoader(Augmented(), 4, shuffle=True)

    with pytest.raises(TypeError, match=r"cannot resume a torch\.utils.*stoker\.install"):
        fit(make, 0)
    stoker.install()
    try:
        callback = saver(tmp_path, saved := [], package=pytorch_lightning)
        expected = fit(make, 0, [callback], package=pytorch_lightning)[1]
        assert_same(fit(make, 1, checkpoint=saved[6], package=pytorch_lightning)[1], expected)
    finally:
        stoker.uninstall()


@pytest.mark.parametrize(
    ("hook", "options", "words"),
    [
        ("on_before_backward", {}, "middle of a step"),
        ("on_validation_batch_end", {}, "middle of a validation"),
        ("on_train_batch_end", {"accumulate_grad_batches": 2}, "between two optimiser steps"),
    ],
)
def test_a_checkpoint_that_cannot_be_exact_says_so(hook, options, words, tmp_path):
    make = RUNS["validation"][0]
    expected = fit(make, 0, [saver(tmp_path, saved := [], [hook])], **options)[1]
    with pytest.warns(stoker.DataWarning, match=words):
        assert fit(make, 1, checkpoint=saved[1], **options)[1][1] == expected[1]


def test_checkpoints_that_do_not_fit(tmp_path):
    fit(shuffled, 0, [saver(tmp_path, saved := [])])
    with pytest.raises(stoker.StateError, match=r"length: 14(.|\n)*without ExactResume"):
        fit(lambda: shuffled(15), 0, checkpoint=saved[1])
    checkpoint = torch.load(saved[1], weights_only=True)
    checkpoint["stoker"]["ranks"] *= 2
    torch.save(checkpoint, saved[1])
    with pytest.raises(stoker.StateError, match="within an epoch on 2 ranks"):
        fit(shuffled, 0, checkpoint=saved[1])
    del checkpoint["stoker"]
    torch.save(checkpoint, saved[1])
    with pytest.warns(stoker.DataWarning, match="saved without ExactResume"):
        assert fit(shuffled, 0, checkpoint=saved[1])[1][0] == 12


def test_an_older_package_is_refused_only_if_the_trainer_is_its(monkeypatch):
    monkeypatch.setattr(pytorch_lightning, "__version__", "2.4.0")
    fit(shuffled, 0, max_steps=1)
    with pytest.raises(ImportError, match=r"pytorch_lightning 2\.4\.0 .* needs 2\.5 or later"):
        fit(shuffled, 0, package=pytorch_lightning)


def test_a_release_that_lacks_a_name_is_refused():
    trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=ExactResume())
    del trainer.fit_loop.epoch_loop._skip_next_val
    with pytest.raises(RuntimeError, match=r"lightning \d.* has no `_skip_next_val`"):
        trainer.fit(module(), shuffled())


def test_a_release_that_begins_the_resumed_epoch_anew_is_refused(tmp_path, monkeypatch):
    trainer, _ = fit(shuffled, 0, [saver(tmp_path, saved := [])], max_epochs=1)
    loop = type(trainer.fit_loop.epoch_loop)
    monkeypatch.setattr(loop, "on_run_start", lambda self, fetcher: iter(fetcher))
    with pytest.raises(RuntimeError, match="began the resumed epoch anew"):
        fit(shuffled, 0, checkpoint=saved[1])


def on_a_rank(folder):
    for name in ("workers, validation", "persistent workers", "seed", "auto", "stream"):
        assert_resumes(name, folder / name, devices=2)
    options = {"seed": 1, "optimize": False, "skip_errors": 2, "concurrency": 1, "cache": 1000}
    with pytest.warns(stoker.DataWarning, match="cache"):
        trainer, _ = fit(lambda: shuffled(num_workers="auto", **options), 0, devices=2)
    rebuilt = trainer.train_dataloader
    assert isinstance(rebuilt.sampler, torch.utils.data.DistributedSampler)
    assert {name: getattr(rebuilt, name) for name in options} == options
    assert (type(rebuilt.num_workers), rebuilt.stats().samples) == (AutoWorkerCount, 7)


@pytest.mark.ranks
def test_on_two_ranks_and_then_on_one(tmp_path):
    on_two_ranks(on_a_rank, tmp_path)
    seen, watcher = [], lightning.Callback()
    watcher.on_train_batch_start = lambda trainer, model, batch, index: seen.append(batch)
    second_epoch_s_end = tmp_path / "seed" / "9.ckpt"
    assert fit(RUNS["seed"][0], 0, [watcher], second_epoch_s_end, enable_checkpointing=False)[1][
        :2
    ] == [2 + 2 + 4, 3]
    (expected := shuffled(seed=3)).set_epoch(2)
    assert_same(seen, [*expected])
    assert fit(RUNS["no workers"][0], 0, checkpoint=tmp_path / "workers, validation" / "4.ckpt")[1][
        :2
    ] == [2 + 4 + 4, 3]
