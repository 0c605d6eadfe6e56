"""The scheduler under every order of results and deaths."""

import itertools
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.execution.scheduler import Scheduler


class Simulation:
    """Workers with `lengths[w]` batches each, that answer in the order that `choose` picks."""

    def __init__(self, lengths, prefetch, in_order, tasks):
        self.scheduler = Scheduler(len(lengths), prefetch, in_order=in_order)
        self.lengths, self.prefetch, self.tasks = lengths, prefetch, tasks
        self.queues = [deque() for _ in lengths]
        self.made = [0] * len(lengths)
        self.dead = set()
        self.delivered = []
        for _ in range(len(lengths) * prefetch):
            self.dispatch()

    def dispatch(self):
        if self.tasks and (assigned := self.scheduler.assign()):
            self.tasks -= 1
            number, worker = assigned
            self.queues[worker].append(number)
            assert sum(map(len, self.queues)) <= self.prefetch * len(self.queues)

    def answer(self, choose):
        busy = [w for w, queue in enumerate(self.queues) if queue and w not in self.dead]
        assert busy, "the scheduler waits for nobody"
        worker = choose(st.sampled_from(busy))
        number = self.queues[worker].popleft()
        if self.made[worker] == self.lengths[worker]:
            self.scheduler.end(number)
        else:
            self.scheduler.complete(number, (worker, self.made[worker], number))
            self.made[worker] += 1

    def run(self, choose, death=None):
        for step in itertools.count():
            if death and step == death[0]:
                self.dead.add(death[1])
                self.scheduler.die(death[1])
            if (item := self.scheduler.deliver()) is not None:
                self.delivered.append(item)
                self.dispatch()
            elif self.scheduler.finished or self.scheduler.stranded_by() is not None:
                return
            else:
                self.answer(choose)


WORKERS, PREFETCH, TASKS = st.integers(1, 4), st.integers(1, 3), st.integers(0, 20)
LENGTHS = st.lists(st.integers(0, 6), min_size=1, max_size=4)
MANY = 10**6


@given(WORKERS, PREFETCH, TASKS, st.data())
def test_in_order_batch_k_comes_kth_from_worker_k_mod_w(workers, prefetch, tasks, data):
    run = Simulation([MANY] * workers, prefetch, True, tasks)
    run.run(data.draw)
    assert run.delivered == [(k % workers, k // workers, k) for k in range(tasks)]
    assert run.scheduler.idle


@given(WORKERS, PREFETCH, TASKS, st.data())
def test_out_of_order_each_batch_comes_once(workers, prefetch, tasks, data):
    run = Simulation([MANY] * workers, prefetch, False, tasks)
    run.run(data.draw)
    assert sorted(number for _, _, number in run.delivered) == list(range(tasks))


@settings(max_examples=300)
@given(LENGTHS, PREFETCH, st.booleans(), st.data())
def test_streams_take_turns_and_lose_nothing(lengths, prefetch, in_order, data):
    run = Simulation(lengths, prefetch, in_order, MANY)
    run.run(data.draw)
    turns = [(turn, worker) for worker, turn, _ in run.delivered]
    expected = sorted((t, worker) for worker, length in enumerate(lengths) for t in range(length))
    assert (turns if in_order else sorted(turns)) == expected


@settings(max_examples=300)
@given(WORKERS, PREFETCH, TASKS, st.integers(0, 30), st.data())
def test_a_death_is_reported_exactly_when_it_loses_a_batch(workers, prefetch, tasks, step, data):
    victim = data.draw(st.integers(0, workers - 1))
    run = Simulation([MANY] * workers, prefetch, True, tasks)
    run.run(data.draw, (step, victim))
    assert [number for _, _, number in run.delivered] == list(range(len(run.delivered)))
    assert run.scheduler.stranded_by() == (None if len(run.delivered) == tasks else victim)


@given(LENGTHS, PREFETCH, st.data())
def test_an_abandoned_epoch_delivers_nothing_and_becomes_idle(lengths, prefetch, data):
    run = Simulation(lengths, prefetch, True, MANY)
    run.answer(data.draw)
    run.scheduler.abandon()
    while not run.scheduler.idle:
        run.answer(data.draw)
        assert run.scheduler.deliver() is None
    assert not any(run.queues)
