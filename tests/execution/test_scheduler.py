"""The scheduler under every order of results and deaths."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.execution.scheduler import Scheduler


class Simulation:
    """Workers with `lengths[w]` batches each, that answer in the order that `choose` picks."""

    def __init__(self, lengths, prefetch, in_order, tasks, **options):
        self.scheduler = Scheduler(len(lengths), prefetch, in_order=in_order, **options)
        self.lengths, self.prefetch, self.numbers = lengths, prefetch, iter(range(tasks))
        self.queues = [deque() for _ in lengths]
        self.made = [0] * len(lengths)
        self.delivered = []
        for _ in range(len(lengths) * prefetch):
            self.dispatch()

    def dispatch(self):
        number = next(self.numbers, None)
        if number is not None and (worker := self.scheduler.assign(number)) is not None:
            self.queues[worker].append(number)
            assert sum(map(len, self.queues)) <= self.prefetch * len(self.queues)

    def answer(self, choose):
        busy = [w for w, queue in enumerate(self.queues) if queue]
        assert busy, "the scheduler waits for nobody"
        worker = choose(st.sampled_from(busy))
        number = self.queues[worker].popleft()
        if self.made[worker] == self.lengths[worker]:
            self.scheduler.end(number)
        else:
            self.scheduler.complete(number, (worker, self.made[worker], number))
            self.made[worker] += 1

    def run(self, choose, before_waiting=lambda: None):
        while not self.scheduler.finished:
            if (item := self.scheduler.deliver()) is not None:
                self.delivered.append(item)
                self.dispatch()
            else:
                before_waiting()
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


@given(WORKERS, PREFETCH, TASKS, st.data())
def test_a_dead_workers_tasks_are_known_at_any_moment(workers, prefetch, tasks, data):
    run = Simulation([MANY] * workers, prefetch, True, tasks, turn=1)

    def check():
        assert [run.scheduler.unanswered_by(w) for w in range(workers)] == list(
            map(list, run.queues)
        )

    run.run(data.draw, check)
    assert [worker for worker, _, _ in run.delivered] == [(k + 1) % workers for k in range(tasks)]


@settings(max_examples=300)
@given(WORKERS, PREFETCH, TASKS, st.booleans(), st.data())
def test_no_task_waits_while_a_free_worker_is_idle(workers, prefetch, tasks, in_order, data):
    run = Simulation([MANY] * workers, prefetch, in_order, tasks, any_worker=True)

    def rebalance():
        while pair := run.scheduler.imbalance():
            number = run.queues[pair[0]][1]
            run.queues[pair[0]].remove(number)
            run.queues[pair[1]].append(number)
            run.scheduler.move(number, pair[1])
        assert all(run.queues) or max(map(len, run.queues)) <= 1

    run.run(data.draw, rebalance)
    numbers = [number for _, _, number in run.delivered]
    assert (numbers if in_order else sorted(numbers)) == list(range(tasks))


@given(LENGTHS, PREFETCH, st.data())
def test_an_abandoned_epoch_delivers_nothing_and_becomes_idle(lengths, prefetch, data):
    run = Simulation(lengths, prefetch, True, MANY)
    run.answer(data.draw)
    run.scheduler.abandon()
    while not run.scheduler.idle:
        run.answer(data.draw)
        assert run.scheduler.deliver() is None
    assert not any(run.queues)
