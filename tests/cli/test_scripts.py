"""`stoker doctor` on a whole script, which must neither train nor change the user's files."""

import json
import textwrap
from pathlib import Path

import pytest

from stoker.cli.main import main

pytestmark = pytest.mark.slow

TRAIN = """\
import argparse, atexit, os, pathlib, shutil, tempfile, torch
from torch.utils.data import DataLoader, Dataset

class Lines(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor([float(pathlib.Path(self.path).read_text())])

def save():
    torch.save(model.state_dict(), "runs/new.tmp")
    os.replace("runs/new.tmp", "runs/last.pt")
    torch.save(model.state_dict(), "runs/final.pt")

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int)
    size = parser.parse_args().workers
    shutil.rmtree("runs")
    os.makedirs("runs")
    pathlib.Path("runs/log.txt").write_text("lost")
    torch.save({}, "runs/last.pt")
    os.remove("runs/last.pt")
    atexit.register(save)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        pathlib.Path(folder, "number").write_text("1")
        train = DataLoader(Lines(f"{folder}/number"), size)  # train
        copy = DataLoader(train.dataset, size)
        print(next(iter(train)))
        broken = DataLoader(Lines("absent"))  # broken
        model = torch.nn.Linear(1, 1)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        try:
            for batch in train:
                model(batch).sum().backward()
                optimiser.step()  # step
                print("trained")
        finally:
            save()
        list(DataLoader(range(99), 3))  # test
"""


def line_of(comment):
    (number,) = [n for n, line in enumerate(TRAIN.splitlines(), 1) if line.endswith(f"# {comment}")]
    return f"train.py:{number}"


@pytest.fixture
def doctor(tmp_path, monkeypatch, capfd):
    def run(script, *arguments):
        Path("train.py").write_text(textwrap.dedent(script))
        status = main(["doctor", "--seconds", "0.01", "--workers", "0", *arguments])
        assert {path.name: path.read_text() for path in Path("runs").iterdir()} == kept
        assert {path.name for path in Path().iterdir()} <= {"train.py", "runs", "__pycache__"}
        return status, *capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    kept = {"last.pt": "weights", "log.txt": "losses"}
    Path("runs").mkdir()
    for name, text in kept.items():
        Path("runs", name).write_text(text)
    return run


def test_a_script_is_stopped_before_it_trains(doctor):
    status, out, error = doctor(TRAIN, "--json", "train.py", "--workers", "5")
    found = json.loads(out)
    train, broken = found["loaders"]
    assert (train["location"], train["identical"]) == (line_of("train"), True)
    assert "batches of 5" in train["plan"]
    assert (broken["location"], status) == (line_of("broken"), 1)
    assert broken["error"].startswith("FileNotFoundError")
    assert f"{line_of('step')}, before its first optimiser step" in found["ending"]
    assert found["not_reached"] == [line_of("test")]
    assert [Path(path).name for path in found["protected_files"]] == ["runs", "log.txt", "last.pt"]
    assert "trained" not in error
    assert f"{line_of('train')}: [1/" in error


def test_short_epochs_reach_a_later_loader(doctor):
    script = TRAIN.replace('Lines("absent")', "range(7)").replace('f"{folder}/number"', "'/'")
    script = script.replace("float(pathlib.Path(self.path).read_text())", "1.0")
    status, out, error = doctor(script, "--short-epochs", "-m", "train", "--workers", "5")
    assert (status, error.count("trained")) == (0, 2)
    assert f"Loader 3 of 3, built at {line_of('test')}" in out
    assert "The script ran to its end." in out


def test_a_loop_without_an_optimiser_is_stopped_too(doctor):
    script = """
        from torch.utils.data import DataLoader
        loaders = [DataLoader(range(100 + n)) for n in range(5)]
        for batch in loaders[0]:
            print("batch")
    """
    status, out, error = doctor(script, "--json", "train.py")
    found = json.loads(out)
    assert (status, error.count("batch\n")) == (0, 8)
    assert (len(found["loaders"]), found["not_examined"]) == (3, 2)


def test_a_script_that_would_train_in_other_processes_is_stopped(doctor):
    script = "import torch; torch.multiprocessing.spawn(print, nprocs=2)"
    status, out, error = doctor(script, "train.py")
    assert (status, out) == (2, "")
    assert "built no DataLoader" in error
    assert "before it started 2 processes" in error
