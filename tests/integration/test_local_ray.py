"""With no Ray running, the executor starts one, and leaves the program as it was."""

import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "on_ray.py"
SCRIPT = f"""
import random, runpy, signal
signal.signal(signal.SIGTERM, handler := lambda *_: None)
draws = random.getstate()
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
print("untouched:", signal.getsignal(signal.SIGTERM) is handler, random.getstate() == draws)
"""


def test_the_example(quiet_ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")  # Other tests' clusters may be running.
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert "in 2 worker processes on Ray" in done.stdout
    assert "those of local workers: True\nuntouched: True True\n" in done.stdout
