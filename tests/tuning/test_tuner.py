"""The search, against simulated machines, and this rank's share of the real one."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.tuning import resources
from stoker.tuning.tuner import Trial, Tuner


def machine(cost, step, cores, receive=0.0, start=0.0):
    def trial(workers):
        if workers == 0:
            return Trial(cost + step, cost, cost)
        pace = max(cost / min(workers, cores), step + receive)
        return Trial(pace, pace - step, cost, start * workers)

    return trial


def search(trial, most, tuner=None):
    tuner, tried = tuner or Tuner(may_be_inline=True), []
    for _ in range(12):
        if not tuner.is_settled:
            tried.append(tuner.workers)
            tuner.record(trial(tuner.workers), most)
    return tuner, tried


SECONDS = st.sampled_from([0.0, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0])


@given(SECONDS.filter(bool), SECONDS, st.integers(1, 64), SECONDS)
def test_it_ends_near_the_best_and_never_below_none(cost, step, most, receive):
    trial = machine(cost, step, most, receive)
    tuner, tried = search(trial, most)
    best = min(trial(workers).total for workers in range(most + 1))
    assert trial(tuner.workers).total <= best / 0.9
    assert trial(tuner.workers).total <= trial(0).total
    assert max(tried) <= most
    assert len(set(tried)) <= 6


def test_it_takes_no_more_than_the_loop_needs_and_grows_if_that_changes():
    tuner, _ = search(machine(cost=1, step=0.4, cores=64), 64)
    assert tuner.workers == 3
    assert search(machine(cost=1, step=0.1, cores=64), 64, tuner)[0].workers == 12


def test_it_stops_growing_when_that_does_not_help():
    tuner, tried = search(machine(cost=1, step=0, cores=4), 64)
    assert (tuner.workers, tuner.is_settled, tried) == (4, True, [1, 4, 16])


def test_workers_that_cost_more_to_start_than_they_save():
    assert search(machine(cost=1e-4, step=0, cores=8, start=0.01), 8)[1] == [1, 0]


@pytest.fixture
def host(tmp_path, monkeypatch):
    """16 cores, in the cgroup /job/step."""

    def limit(files, membership="0::/job/step"):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    return limit


@pytest.mark.linux
def test_cores_follow_affinity_quotas_and_other_ranks(host, monkeypatch):
    assert resources.cores() == 16
    host({"job/step/cpu.max": "max 100000", "job/cpu.max": "650000 100000"})
    assert resources.cores() == 6
    files = {"cpu/cpu.cfs_quota_us": "1200000", "cpu/cpu.cfs_period_us": "100000"}
    host(files, "3:cpu,cpuacct:/docker/a")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert resources.cores() == 3
    host({}, "")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16 if pid else 4)))
    assert resources.cores() == 4
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "64")
    assert resources.cores() == 1


def test_memory_follows_the_cgroup_and_other_ranks(host, monkeypatch):
    host(
        {
            "job/memory.max": "9000",
            "job/memory.current": "7000",
            "job/memory.stat": "inactive_file 1000",
        }
    )
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "2(x3)")
    assert resources.free_memory() == 1500
