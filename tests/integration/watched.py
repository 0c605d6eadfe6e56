"""One rank of a training script. Usage: watched.py STEP_TO_DIE_AT SCRIPT FOLDER"""

import os
import runpy
import signal
import sys
import warnings

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import stoker
from stoker.loader.engine import Engine

last, sys.argv = int(sys.argv[1]), sys.argv[2:]
seen, totals = {"steps": 0, "skip_errors": set()}, []


def on_step(optimiser, arguments, keywords):
    seen["weights"] = [each for group in optimiser.param_groups for each in group["params"]]
    seen["steps"] += 1
    if seen["steps"] == last:
        os.kill(os.getpid(), signal.SIGKILL)


def iterate(engine, loader, original=Engine.iterate):
    seen["skip_errors"].add(loader.skip_errors)
    return original(engine, loader)


register_optimizer_step_post_hook(on_step)
Engine.iterate = iterate
Engine.on_first_use = lambda explanation: totals
warnings.simplefilter("error", stoker.DataWarning)
runpy.run_path(sys.argv[0], run_name="__main__")
seen["batches"] = sum(each.batches for each in totals)
torch.save(seen, f"{sys.argv[1]}/rank{os.environ['RANK']}.pt")
