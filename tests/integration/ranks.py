"""Running a script, or a function of a test module, on two ranks."""

import importlib
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import stoker


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    root, output = Path(__file__).parents[2], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*launch, *arguments], cwd=root, text=True, **output) as process:
        try:
            printed = process.communicate()
        finally:
            process.terminate()  # It passes this on to the ranks, which SIGKILL would leave.
    return subprocess.CompletedProcess(process.args, process.returncode, *printed)


def on_two_ranks(function, folder):
    module = f"tests.integration.{function.__module__.rpartition('.')[2]}"
    done = torchrun("-m", __name__, module, function.__name__, folder)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    warnings.simplefilter("error", stoker.DataWarning)
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(Path(sys.argv[3]))
