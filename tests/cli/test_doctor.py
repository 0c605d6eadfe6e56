import json
import multiprocessing
import sys
import textwrap

import pytest

import stoker
from stoker import _linux
from stoker.cli.main import main

SCRIPT = """
    import os, random, time, torch
    from torch.utils.data import DataLoader, Dataset, TensorDataset

    class Compose:
        def __init__(self, transforms):
            self.transforms = transforms

        def __call__(self, value):
            for transform in self.transforms:
                value = transform(value)
            return value

    def blur(value):
        time.sleep(0.003)
        return value

    class Samples(Dataset):
        def __init__(self, draw=lambda: 0):
            self.transform, self.draw = Compose([float, blur]), draw

        def __len__(self):
            return 40

        def __getitem__(self, index):
            return self.transform(index), self.draw()

    def make_loader():
        print("chatter")
        os.write(1, b"more chatter")
        return DataLoader(Samples(random.Random(0).random), 2, shuffle=True, drop_last=True)

    def unrepeatable():
        return DataLoader(Samples(time.time), 2)

    def broken():
        return Samples(lambda: {}["label"])

    def opens_in_workers():
        def open_data(worker):
            torch.utils.data.get_worker_info().dataset.draw = int

        return DataLoader(Samples(None), num_workers=1, worker_init_fn=open_data, timeout=9)

    def elsewhere():
        import stoker
        from unittest import mock

        cluster = mock.Mock(spec=stoker.execution.protocol.RemoteBackend)
        return stoker.DataLoader(range(40), num_workers=1, executor=cluster)

    def once():
        return DataLoader(range(4), batch_sampler=iter([[0], [1]]))

    def needs(config):
        pass

    table, nothing, number = TensorDataset(torch.rand(500, 4)), [], 3
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch, capfd):
    def run(target, *flags):
        status = main(["doctor", target, "--seconds", "0.1", "--workers", "0,2", *flags])
        return status, *capfd.readouterr()

    (tmp_path / "training.py").write_text(textwrap.dedent(SCRIPT))
    (tmp_path / "faulty.py").write_text("import absent_package\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield run
    sys.modules.pop("training", None)


def test_json_has_the_findings_and_nothing_else(doctor):
    status, out, _ = doctor("training.py:make_loader", "--json")
    findings = json.loads(out)
    assert (status, findings["identical"], findings["resume_exact"]) == (0, True, True)
    environment = findings["environment"]
    assert environment["stoker"] == stoker.__version__
    assert environment["start method"] == multiprocessing.get_start_method()
    assert environment["transport"] == ("memfd" if _linux.IS_AVAILABLE else "shared_memory")
    steps = {step["step"]: step["microseconds"] for step in findings["breakdown"]}
    assert list(steps) == ["Samples.__getitem__, the rest", "float", "blur", "collate"]
    assert steps["blur"] >= 3000
    assert [(s["workers"], s["torch"] > 0, s["stoker"] > 0) for s in findings["speeds"]] == [
        (workers, True, True) for workers in (0, 2)
    ]
    (trap,) = findings["traps"]
    assert "own copy of the generator" in trap
    assert "Pass seed=0 (or any number) to stoker.DataLoader" in trap
    current = findings["current"]
    assert (current["workers"], findings["gain"]) == (0, current["stoker"] / current["torch"])
    assert findings["line"] == (
        "loader = stoker.DataLoader(dataset, batch_size=2, shuffle=True, drop_last=True, "
        f"num_workers={findings['best_workers']}, seed=0)"
    )


def test_the_report_on_a_dataset_in_a_module(doctor):
    status, out, progress = doctor("training:table", "--batch-size", "50")
    assert status == 0
    assert "[2/9] timing num_workers=2" in progress
    for text in (
        "fully compiled",
        "█",
        "✓  Batches are identical",
        "✓  Resume is exact",
        "No traps",
        "with the same arguments",
        "The change that gains most",
    ):
        assert text in out
    assert "stoker.DataLoader(dataset, batch_size=50, shuffle=True, num_workers=" in out


def test_a_dataset_that_works_only_in_workers(doctor):
    findings = json.loads(doctor("training.py:opens_in_workers", "--json")[1])
    assert [speed["workers"] for speed in findings["speeds"]] == [2]
    assert [step["step"] for step in findings["breakdown"]] == ["read", "collate"]
    assert "worker_init_fn=worker_init_fn, num_workers=2, timeout=9" in findings["line"]


def test_it_says_that_an_executor_is_not_examined(doctor):
    assert "without executor=" in doctor("training.py:elsewhere", "--json")[1]


def test_data_that_never_repeats_fails_both_checks(doctor):
    out = doctor("training.py:unrepeatable")[1]
    assert "two runs of torch differ too" in out
    assert "✗  Resume is not exact" in out


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("training.py:", "should be FILE.py:NAME"),
        ("absent.py", "there is no file absent.py"),
        ("absent.py:loader", "there is no file absent.py"),
        ("training.py:make_lodaer", "has no 'make_lodaer'; it has 'make_loader'"),
        ("training.py:number", "is not a loader or a dataset: its type is int"),
        ("training.py:nothing", "gives an empty dataset"),
        ("training.py:once", "only once"),
        ("training.py:needs", "missing a required argument: 'config'"),
        ("faulty.py:loader", "ModuleNotFoundError: No module named 'absent_package' (faulty.py:1)"),
        ("training.py:broken", "KeyError: 'label' Raised by sample"),
    ],
)
def test_a_wrong_target_gives_one_line(doctor, target, text):
    status, out, error = doctor(target)
    *progress, message = error.splitlines()
    assert (status > 0, out) == (True, "")
    assert text in message
    assert all(line.startswith(("[", "Running")) for line in progress)
