import subprocess
import sys

import pytest

from stoker.cli.main import main

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, torch, sibling
from torch.utils.data import DataLoader
if __name__ == "__main__":
    for epoch in range(2):
        total = sum(int(batch.sum()) for batch in DataLoader(torch.arange(10), 5))
    print(total, sys.argv[1:])
    sys.exit(3)
"""


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]], ids=str)
def test_a_script_keeps_its_arguments_output_and_status(tmp_path, program):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "sibling.py").touch()
    command = [sys.executable, "-m", "stoker", "run", *program, "-m", "--help"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (3, "45 ['-m', '--help']\n")
    plan, waiting = done.stderr.splitlines()
    assert plan.startswith("stoker: Tensor, 10 samples, batches of 5: fully compiled")
    assert waiting.endswith("for 20 samples")


@pytest.mark.parametrize(("program", "text"), [([], "name a script"), (["no.py"], "no file no.py")])
def test_a_missing_script(program, text, capsys):
    with pytest.raises(SystemExit):
        main(["run", *program])
    assert text in capsys.readouterr().err
