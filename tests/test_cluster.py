"""A sweep that tunes the backbone, disturbed in the ways that long jobs are."""

import json
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import dask
import pytest
import torch
from distributed import Client, Scheduler, SpecCluster, Worker, get_worker

import medmicn_short as ms
from medmicn_short.training.distributed import keep_workers, on_cluster, worker_threads

SWEEP = {"depth": "full", "epochs": 1, "image_size": 32, "n_scales": 3, "n_seeds": 2, "device": "cpu", "stage": 1}
PATIENTS = 60


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def models_csv(**options):
    return ms.audit_cohort(ms.load_cohort("phantom", patients=PATIENTS), **SWEEP, **options).models.to_csv()


def units(cache):
    return {(path.name, path.stat().st_mtime_ns) for path in cache.glob("sweeps/*/*.safetensors")}


@pytest.fixture
def start():
    """Run code in processes with our settings and threads, and kill them afterwards. They share one import of torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["medmicn_short.api.audit", "distributed"])
    with ExitStack() as stack:

        def run(code):
            setup = f"import os, torch; os.environ.update(ours); torch.set_num_threads({torch.get_num_threads()})"
            (process := context.Process(target=exec, args=[f"{setup}; {code}", {"ours": dict(os.environ)}])).start()
            stack.callback(process.join)
            stack.callback(process.kill)
            return process

        yield run


def dask_command(name, *arguments):
    """The code that `dask scheduler` or `dask worker` runs, on 127.0.0.1."""
    words = [*map(str, arguments), "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    return f"from distributed.cli.dask_{name} import main; main({words})"


def test_disturbed_sweeps_give_the_same_models(tmp_path, monkeypatch, start):
    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path / "calm"))
    undisturbed = models_csv()

    monkeypatch.setenv("MEDMICN_CACHE", str(cache := tmp_path / "killed"))
    job = start(f"import medmicn_short as m; m.audit_cohort(m.load_cohort('phantom', patients={PATIENTS}), **{SWEEP})")
    wait_for(lambda: len(units(cache)) >= 2)
    job.kill()
    job.join()
    finished = units(cache)
    assert models_csv() == undisturbed
    assert finished < units(cache)

    monkeypatch.setenv("MEDMICN_CACHE", str(cache := tmp_path / "cluster"))
    start(dask_command("scheduler", "--port", 0, "--scheduler-file", file := tmp_path / "s.json"))
    address = json.loads(wait_for(lambda: file.exists() and file.read_text()))["address"]
    workers = [start(dask_command("worker", address, "--no-nanny", "--nthreads", 1)) for _ in "ab"]
    with Client(address, set_as_default=False) as watcher, ThreadPoolExecutor() as pool:
        watcher.wait_for_workers(2)
        victim = next(name for name, pid in watcher.run(os.getpid).items() if pid == workers[0].pid)
        sweep = pool.submit(models_csv, scheduler=address)
        wait_for(lambda: sweep.done() or (units(cache) and watcher.processing()[victim]))
        workers[0].kill()
        assert len(units(cache)) < 8
        assert sweep.result() == undisturbed


class Queue(SpecCluster):
    """What dask-jobqueue's clusters are built on, with workers in this process for jobs."""

    def scale(self, n=0, jobs=0):
        return super().scale(n or jobs)

    def end_jobs(self):
        for worker in list(self.workers.values()):
            self.sync(worker.close, executor_wait=False)


@pytest.fixture
def queue():
    local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    parts = {
        "scheduler": {"cls": Scheduler, "options": local},
        "worker": {"cls": Worker, "options": local | {"nthreads": 1}},
    }
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "10ms"}), Queue(**parts) as cluster:
        yield cluster


def end_jobs_midway(queue, scheduler, gate):
    """The results of four units, of which all but one wait until the first jobs have ended."""

    def work(gate, unit):
        while unit and not gate.exists():
            time.sleep(0.01)
        return 2 * unit

    first = dict(on_cluster(work, gate, [0], scheduler))
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(dict, on_cluster(work, gate, [1, 2, 3], scheduler))
        wait_for(lambda: any(worker.state.executing for worker in queue.workers.values()))
        queue.end_jobs()
        gate.touch()
        return first | rest.result()


def test_jobs_that_reach_their_time_limit_are_replaced(queue, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDMICN_WORKER_WAIT", "2")
    with keep_workers(queue, jobs=1, every=0.05) as scheduler:
        assert end_jobs_midway(queue, scheduler, tmp_path / "gate") == {0: 0, 1: 2, 2: 4, 3: 6}


def test_a_sweep_stops_when_its_jobs_are_gone_for_good(queue, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDMICN_WORKER_WAIT", "0.005")
    queue.scale(1)
    queue.wait_for_workers(1)
    with pytest.raises(ms.InputError, match="no worker for .* time limit"):
        end_jobs_midway(queue, queue.scheduler_address, tmp_path / "gate")


def test_a_worker_with_many_threads_takes_one_task_at_a_time(queue):
    def work(_, unit):
        time.sleep(0.05)
        return worker_threads(), get_worker().state.executing_count

    queue.new_spec["options"]["nthreads"] = 3
    queue.scale(1)
    assert set(dict(on_cluster(work, None, range(3), queue.scheduler_address)).values()) == {(3, 1)}


def test_a_sweep_says_that_it_can_resume_when_its_scheduler_dies(start, tmp_path):
    scheduler = start(dask_command("scheduler", "--port", 0, "--scheduler-file", file := tmp_path / "s.json"))
    address = json.loads(wait_for(lambda: file.exists() and file.read_text()))["address"]
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}), ThreadPoolExecutor() as pool:
        with Client(address, set_as_default=False) as watcher:
            sweep = pool.submit(dict, on_cluster(max, 0, [1], address))
            wait_for(lambda: sweep.done() or watcher.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
        scheduler.kill()
        with pytest.raises(ms.InputError, match="scheduler .* has stopped. The run can resume"):
            sweep.result()


def test_a_scheduler_without_the_package_is_refused(queue, monkeypatch):
    monkeypatch.setattr("medmicn_short.training.distributed.find_spec", {}.get)
    with pytest.raises(ms.InputError, match="not installed for the Dask scheduler"):
        next(on_cluster(max, 0, [1], queue.scheduler_address))
