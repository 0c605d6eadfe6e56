"""What the kernels cost a new process: the time to its first batch, less that to a later first."""

import os
import subprocess
import sys
import tempfile

from rich import box
from rich.table import Table

PROGRAM = """
import sys, time, stoker
from torchvision import transforms as T
from benchmarks import vision_data

steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor()]
if sys.argv[1] == "more":
    steps[:0] = [T.Pad(1), T.RandomRotation(9), T.RandomRotation(9, T.InterpolationMode.BILINEAR)]
    steps[-1:-1] = [T.ColorJitter(0.1, 0.1, 0.1, 0.1), T.Grayscale()]
make = vision_data.photos if sys.argv[1] == "JPEG" else vision_data.cifar
dataset = make(None, 8, T.Compose(steps))
print(flush=True)
sys.stdin.readline()

def first_batch():
    start = time.perf_counter()
    next(iter(stoker.DataLoader(dataset, 4)))
    return time.perf_counter() - start

print(first_batch() - first_batch())
"""


def _slowest(kernels: str, processes: int, cache: str) -> str:
    command, pipe = [sys.executable, "-c", PROGRAM, kernels], subprocess.PIPE
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    ranks = [
        subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True)
        for _ in range(processes)
    ]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    return f"{max(float(rank.communicate()[0]) for rank in ranks):.2f}"


def measure() -> Table:
    report = Table(
        "Pipeline",
        "Processes at once",
        "First ever",
        "Later",
        title="Seconds for Numba, the kernels and the probes",
        box=box.MARKDOWN,
        title_justify="left",
    )
    for kernels, processes in (("usual", 1), ("JPEG", 1), ("more", 1), ("usual", 8)):
        with tempfile.TemporaryDirectory() as cache:
            times = [_slowest(kernels, processes, cache) for _ in range(2)]
        report.add_row(f"{kernels} kernels", str(processes), *times)
    return report
