"""Killing workers at every step of the protocol, and comparing with an undisturbed run."""

import collections
import multiprocessing
import os
import random
import signal
import warnings

import numpy as np
import torch

import stoker
from stoker.transport.channel import Channel
from stoker.transport.segments import has_memfd
from stoker.transport.sender import Sender
from tests.helpers import assert_same, seed_everything
from tests.resuming import Counting, Noisy, Rewinding, WithIterator, as_stream

STEPS = ["start", "receive", "sample", "pack", "descriptor", "half a message", "sent"]
if not has_memfd():
    STEPS.remove("descriptor")


class Reaper:
    """Its workers kill themselves at the steps in `plan`, one after another."""

    def __init__(self, plan):
        self.plan, self.progress = plan, multiprocessing.Array("i", 2)
        self.answered = False

    def is_due(self, step):
        with self.progress.get_lock():
            kills, passed = self.progress
            # Only a new worker can die at the start, and another must first have made a batch.
            if kills == len(self.plan) or self.plan[kills][0] != step:
                return False
            if step != "start" and not self.answered:
                return False
            is_due = passed >= self.plan[kills][1]
            self.progress[:] = (kills + 1, 0) if is_due else (kills, passed + 1)
            return is_due

    def reach(self, step):
        if self.is_due(step):
            os.kill(os.getpid(), signal.SIGKILL)

    def arm(self, worker):
        def before(owner, name, step):
            original = getattr(owner, name)
            setattr(owner, name, lambda *given: self.reach(step) or original(*given))

        def send(channel, message):
            channel.queue(message)
            if self.is_due("half a message"):
                channel.socket.send(channel.backlog[0][: len(message) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
            channel.flush()

        def answer(sender, *given, original=Sender.send):
            original(sender, *given)
            self.answered = True
            self.reach("sent")

        self.reach("start")
        before(Channel, "receive", "receive")
        before(Noisy, "__getitem__", "sample")
        before(Sender, "pack", "pack")
        before(Channel, "send_descriptor", "descriptor")
        Channel.send, Sender.send = send, answer


def large(samples):
    """Of many sizes, so that new segments are often needed."""
    size = 10_000 * (1 + int(np.random.randint(40)))
    return stoker.default_collate(samples), torch.rand(size)


SETTINGS = [
    lambda: {"dataset": Noisy(60, held=True), "shuffle": True, "seed": 1},
    lambda: {"dataset": held_alike(), "shuffle": True, "persistent_workers": True},
    lambda: {"dataset": Counting(60), "prefetch_factor": 3},
    lambda: {"dataset": as_stream(Rewinding, 33), "persistent_workers": True},
    lambda: {"dataset": as_stream(WithIterator, 33), "seed": 2},
]


def held_alike():
    dataset = Noisy(60)
    dataset.held = [np.random.default_rng(0), random.Random(0), torch.Generator()]
    return dataset


def run(settings, reaper):
    seed_everything(0)
    options = {"batch_size": 3, "num_workers": 2, "collate_fn": large} | settings()
    with stoker.DataLoader(**options, worker_init_fn=reaper.arm) as loader:
        return [list(loader) for _ in range(3)]


def survive(kills, seed):
    """Returns how many workers were killed at each step."""
    rng, killed, expected = random.Random(seed), collections.Counter(), {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was replaced|Each worker draws", stoker.DataWarning)
        while killed.total() < kills or len(killed) < len(STEPS):
            for settings in SETTINGS:
                if settings not in expected:
                    expected[settings] = run(settings, Reaper([]))
                steps = rng.sample(STEPS[1:], len(STEPS) - 1)
                steps.insert(rng.randrange(1, 4), "start")
                if settings is SETTINGS[-1]:
                    steps.remove("start")  # Until it has run, nobody knows that it has a state.
                reaper = Reaper([(step, rng.randrange(3) * (step != "start")) for step in steps])
                assert_same(run(settings, reaper), expected[settings], f"{reaper.plan}")
                killed.update(steps[: reaper.progress[0]])
    return killed
