"""The `Trainer`: from every checkpoint of a run, another run reaches the same weights."""

import itertools
import types
import warnings

import pytest
import torch
import transformers

import stoker
from stoker.integrations.transformers import Trainer
from tests.helpers import Computed, assert_same, seed_everything
from tests.integration.ranks import on_two_ranks
from tests.integration.toys import Augmented, Network, Rows, augmented, to_resume_from

EACH_STEP = {"save_strategy": "steps", "save_steps": 1}
KEPT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}


def trust_own_checkpoints(monkeypatch):
    """transformers refuses every checkpoint on torch before 2.6, whose `torch.load` is unsafe.

    A test loads only the files that it has written, so the check is left out for it there.
    """
    if torch.__version__ < "2.6":
        monkeypatch.setattr("transformers.trainer.check_torch_load_is_safe", lambda: None)


@pytest.fixture(autouse=True)
def own_checkpoints_load(monkeypatch):
    trust_own_checkpoints(monkeypatch)


def train(
    folder, checkpoint=None, *, kind=Trainer, dataset=Augmented, ours=None, parts=dict, **options
):
    usual = {"per_device_train_batch_size": 4, "learning_rate": 0.05, "save_strategy": "no"}
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    seed_everything(0)
    trainer = kind(
        network := Network(),
        transformers.TrainingArguments(folder, **usual | quiet | options),
        train_dataset=dataset(),
        eval_dataset=Augmented(4),
        **parts(),
        **{"loader_options": ours} if ours else {},
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    trainer.accelerator.wait_for_everyone()
    assert all(weights.isfinite().all() for weights in network.parameters())
    return trainer, [trainer.state.global_step, dict(network.state_dict())]


def checkpoints(folder):
    return sorted(folder.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))


class Masking(transformers.DataCollatorForLanguageModeling):
    def torch_mask_tokens(self, inputs, **_):
        return inputs * torch.rand(inputs.shape, generator=self.generator), None

    def torch_call(self, rows):
        return {"x": super().torch_call([row["x"] for row in rows])["input_ids"]}


def masking():
    tokenizer = types.SimpleNamespace(mask_token="?", pad_token_id=0, save_pretrained=str)
    return {"data_collator": Masking(tokenizer, seed=1)}


class ShortEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 2 == 0


class Drawing(transformers.TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        torch.rand(())

    on_train_begin = on_epoch_end = on_epoch_begin


DRAWING = {"parts": lambda: {"callbacks": [Drawing()]}, "eval_on_start": True}
RUNS = {
    "seeded collator": EACH_STEP | {"parts": masking, "num_train_epochs": 2},
    "seeded collator, workers": EACH_STEP | KEPT | {"parts": masking, "num_train_epochs": 2},
    "epochs cut short": EACH_STEP | {"parts": lambda: {"callbacks": [ShortEpochs()]}},
    "no workers": EACH_STEP,
    "callbacks that draw": EACH_STEP | DRAWING,
    "workers": EACH_STEP | {"dataloader_num_workers": 2, "eval_strategy": "epoch"},
    "persistent workers": EACH_STEP | KEPT | {"eval_strategy": "steps", "eval_steps": 2},
    "by epoch": DRAWING | {"save_strategy": "epoch", "eval_strategy": "epoch"},
    "one step an epoch": EACH_STEP | {"gradient_accumulation_steps": 4, "eval_strategy": "epoch"},
    "accumulation": EACH_STEP | {"gradient_accumulation_steps": 3},
    "seed": EACH_STEP | {"ours": {"seed": 3}},
    "stream": EACH_STEP | {"dataset": Rows, "max_steps": 9, "eval_strategy": "epoch"},
    # Older releases never take a step if a rank's epoch is shorter than the accumulation.
    "stream, accumulation": EACH_STEP
    | {"dataset": lambda: Rows(30), "max_steps": 5, "gradient_accumulation_steps": 3},
}


def assert_resumes(name, folder):
    trainer, expected = train(folder, **RUNS[name])
    loader = trainer.callback_handler.train_dataloader
    assert trainer.args.process_index or loader.stats().samples
    assert len(checkpoints(folder)) >= 3
    for path in to_resume_from(checkpoints(folder), all_of_them=name in ("no workers", "stream")):
        resumed = train(folder / f"from {path.name}", path, **RUNS[name])[1]
        assert_same(resumed, expected, f"{name} from {path.name}")


def assert_gives_the_stock_numbers(name, folder):
    stock = train(folder / "stock", kind=transformers.Trainer, **RUNS[name])[1]
    assert_same(train(folder / "ours", **RUNS[name])[1], stock, name)


@pytest.mark.parametrize("name", RUNS)
def test_every_checkpoint_resumes_to_the_same_weights(name, tmp_path):
    assert_resumes(name, tmp_path)


@pytest.mark.parametrize("name", ["accumulation", "stream"])
def test_a_resumed_run_saves_checkpoints_that_resume(name, tmp_path):
    expected = train(folder := tmp_path, **RUNS[name])[1]
    for step in range(1, expected[0]):
        path, folder = folder / f"checkpoint-{step}", tmp_path / str(step)
        assert_same(train(folder, path, **RUNS[name])[1], expected)


@pytest.mark.parametrize(
    ("name", "short"), [("by epoch", {"num_train_epochs": 2}), ("no workers", {"max_steps": 6})]
)
def test_a_run_that_was_cut_short_goes_on_as_a_longer_one(name, short, tmp_path):
    options = RUNS[name] | {"lr_scheduler_type": "constant"}
    train(tmp_path, **options, **short)
    longer = train(tmp_path / "longer", checkpoints(tmp_path)[-1], **options)[1]
    assert_same(longer, train(tmp_path / "whole", **options)[1])


@pytest.mark.parametrize(
    "name", ["no workers", "persistent workers", "stream, accumulation", "seeded collator, workers"]
)
def test_the_numbers_are_those_of_the_stock_trainer(name, tmp_path):
    assert_gives_the_stock_numbers(name, tmp_path)


def test_the_stock_trainer_s_checkpoint_resumes_as_it_does_there(tmp_path):
    options = RUNS["workers"] | {"dataloader_num_workers": 1}
    unbroken = train(tmp_path, kind=transformers.Trainer, **options)[1]
    path = checkpoints(tmp_path)[5]
    stock = train(tmp_path / "stock", path, kind=transformers.Trainer, **options)[1]
    assert not torch.equal(stock[1]["layers.0.bias"], unbroken[1]["layers.0.bias"])
    with pytest.warns(stoker.DataWarning, match="saved without Stoker's adapter"):
        assert_same(train(tmp_path / "ours", path, **options)[1], stock)
    saved = torch.load(checkpoints(tmp_path / "ours")[0] / "stoker_0.pt", weights_only=True)
    assert (saved["epoch"], saved["steps"]) == (1, 3)


def test_another_trainer_with_a_loader_of_its_own(tmp_path):
    class Other(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(stoker.DataLoader(self.train_dataset, 5, True, seed=2))

    options = EACH_STEP | {"kind": type("Mine", (Trainer, Other), {})}
    trainer, expected = train(tmp_path, **options)
    assert (expected[0], trainer.callback_handler.train_dataloader.seed) == (9, 2)
    assert_same(train(tmp_path / "again", checkpoints(tmp_path)[3], **options)[1], expected)


def test_a_subclass_that_collects_its_own_batches(tmp_path):
    class Mine(Trainer):
        def get_batch_samples(self, batches, count, device):
            return list(itertools.islice(batches, count)), None

    expected = train(tmp_path, kind=Mine, **EACH_STEP)[1]
    trainer, reached = train(tmp_path / "again", checkpoints(tmp_path)[5], kind=Mine)
    assert_same(reached, expected)
    assert "get_batch_samples" not in vars(trainer)


def test_gradients_that_a_stream_carries_past_its_end_are_never_lost_in_silence(tmp_path):
    options = RUNS["stream, accumulation"] | {"save_strategy": "epoch"}
    expected = train(tmp_path, **options)[1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", stoker.DataWarning)
        reached = train(tmp_path / "again", checkpoints(tmp_path)[0], **options)[1]
    if not any("between two optimiser steps" in str(each.message) for each in caught):
        assert_same(reached, expected)


def test_a_loop_that_would_resume_in_its_own_way_is_refused(tmp_path):
    class Dividing(Trainer):
        def set_initial_training_values(self, *arguments):
            epochs, per_epoch, *others = super().set_initial_training_values(*arguments)
            return epochs, int(per_epoch), *others

    class Reading(Trainer):
        def __getattribute__(self, name):
            if name == "get_batch_samples":
                return super().get_batch_samples
            return super().__getattribute__(name)

    train(tmp_path, **EACH_STEP, max_steps=3)
    for kind, words in ((Dividing, "set_initial_training_values"), (Reading, "get_batch_samples")):
        with pytest.raises(RuntimeError, match=rf"transformers \d.* did not .* {words}"):
            train(tmp_path / "again", checkpoints(tmp_path)[1], kind=kind)


def test_install_s_options_hold_and_an_evaluation_skips_nothing(tmp_path):
    failing = Computed(8, lambda index: augmented(index // (index != 2)))
    stoker.install(skip_errors=1)
    try:
        trainer, _ = train(tmp_path, dataset=lambda: failing)
        assert trainer.callback_handler.train_dataloader.stats().skipped == [2]
        with pytest.raises(ZeroDivisionError):
            trainer.evaluate(failing)
    finally:
        stoker.uninstall()


def test_options_and_checkpoints_that_do_not_fit(tmp_path):
    with pytest.raises(TypeError, match=r"loader_options takes seed, .* and not batch_size"):
        train(tmp_path, ours={"batch_size": 2})
    train(tmp_path, **EACH_STEP)
    with pytest.raises(stoker.StateError, match=r"length: 14(.|\n)*delete the checkpoint's"):
        train(tmp_path, checkpoints(tmp_path)[1], dataset=lambda: Augmented(15))
    with pytest.raises(stoker.StateError, match="accumulation_steps=1, and this run has 2"):
        train(tmp_path, checkpoints(tmp_path)[1], gradient_accumulation_steps=2)


def on_a_rank(folder):
    trust_own_checkpoints(pytest.MonkeyPatch())
    # On several ranks, older releases load the optimiser to "cpu:0", which torch does not know.
    torch.serialization.register_package(
        11, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    for name in RUNS:
        assert_resumes(name, folder / name)
    for name in ("workers", "stream"):
        assert_gives_the_stock_numbers(name, folder / name)


@pytest.mark.ranks
def test_on_two_ranks(tmp_path):
    on_two_ranks(on_a_rank, tmp_path)
