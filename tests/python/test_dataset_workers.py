"""The processes behind a Python dataset: their seeds, their lives and their deaths."""

import contextlib
import gc
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import DEADLINE_S, Ctl, wait_for
from made import epoch, joined, load


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until_gone(pids):
    wait_for(lambda: not any(map(is_running, pids)), f"the end of {pids}")


def whose(index):
    return index, os.getpid(), os.getppid()


def draw(_):
    return random.getrandbits(32), np.random.randint(2**32, dtype=np.uint32)


def test_draws_differ_everywhere_and_repeat_for_any_workers():
    def run(num_workers, seed=3):
        draws = []
        for rank in range(2):
            options = {"batch_size": 8, "shuffle": True, "seed": seed, "rank": rank, "world": 2}
            with load(48, draw, num_workers=num_workers, **options) as loader:
                draws += np.concatenate(joined(loader) + joined(loader)).tolist()
        return draws

    first = run(4)
    assert len(set(first)) == len(first) == 2 * 2 * 48
    assert run(4) == run(1) == run(0) == first
    assert not set(run(0, seed=4)) & set(first)


def test_draws_repeat_after_a_resume_with_another_batch_size():
    with load(40, draw, batch_size=8, shuffle=True, num_workers=2) as loader:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        rest = joined(batches)
    with load(40, draw, batch_size=5, shuffle=True, num_workers=3) as loader:
        loader.load_state_dict(state)
        np.testing.assert_array_equal(joined(loader), rest)
    with load(41, draw, batch_size=5, shuffle=True) as loader, pytest.raises(ValueError, match="41"):
        loader.load_state_dict(state)


@pytest.mark.parametrize("generator", [random, np.random], ids=["random", "numpy"])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_dataset_that_seldom_draws_gets_the_same_draws(generator, num_workers):
    """Workers stop seeding for a dataset that seems not to draw, and must notice when it does."""
    drawing = [70, 71, 75, 130]

    def seldom(index):
        if index == 77:
            raise KeyError(index)
        return generator.random() if index in drawing else 0.0

    (always,) = epoch(160, lambda _: generator.random(), batch_size=16)
    (got,) = epoch(160, seldom, batch_size=16, num_workers=num_workers, on_error="replace")
    assert np.flatnonzero(got).tolist() == drawing
    assert got[drawing].tolist() == always[drawing].tolist()


def test_samples_made_in_the_consumer_leave_its_generators_alone():
    def draws_after(action):
        random.seed(1)
        np.random.seed(1)
        action()
        return draw(0)

    assert draws_after(lambda: epoch(6, draw, batch_size=2)) == draws_after(lambda: None)


def test_a_batch_is_cut_so_that_all_workers_work_at_once():
    everyone, waited = multiprocessing.Barrier(3), []

    def make(index):
        if index % 2 and not waited:
            waited.append(everyone.wait(DEADLINE_S))
        return os.getpid()

    (pids,) = epoch(60, make, batch_size=6, num_workers=3, prefetch=1)
    assert len(set(pids)) == 3


def test_workers_persist_across_epochs_and_outlive_the_thread_that_made_them():
    with load(64, whose, batch_size=4, num_workers=2) as loader:
        opener = threading.Thread(target=loader.peek)
        opener.start()
        opener.join()
        seen = [joined(loader) for _ in range(5)]
    assert len({pid for _, pids, _ in seen for pid in pids} - {os.getpid()}) in (1, 2)
    assert len({pid for _, _, parents in seen for pid in parents}) == 1


@pytest.mark.parametrize("victim", [1, 2], ids=["worker", "supervisor"])
def test_a_killed_process_is_replaced_and_no_sample_is_lost(victim):
    with load(200, whose, batch_size=10, num_workers=1, prefetch=1) as loader:
        batches = iter(loader)
        first = next(batches)
        os.kill(first[victim][0], signal.SIGKILL)
        wait_until_gone([first[1][0]])
        indices, pids, _ = joined([first, *batches])
    assert list(indices) == list(range(200))
    assert pids[-1] != pids[0]


def test_a_death_is_noticed_though_the_worker_has_forked(tmp_path):
    hold, release = os.pipe()

    def make(i):
        if i == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            if os.fork() == 0:
                os.read(hold, 1)
            os._exit(1)
        return i

    try:
        assert list(epoch(8, make, batch_size=2, num_workers=1)[0]) == list(range(8))
    finally:
        os.write(release, b"x")
        os.close(hold)
        os.close(release)


def test_queues_and_managers_of_multiprocessing_work():
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    queue.put(None)  # Starts its thread, which a fork leaves behind.
    assert queue.get() is None
    with context.Manager() as manager:
        cache = manager.dict({i: 10 * i for i in range(8)})
        (values,) = epoch(8, lambda i: queue.put(i) or cache[i], batch_size=4, num_workers=2)
    assert list(values) == list(range(0, 80, 10))
    seen = set()
    while len(seen) < 8:
        seen.add(queue.get(timeout=DEADLINE_S))


def test_a_queue_that_nobody_reads_holds_nothing_up():
    queue = multiprocessing.get_context("fork").Queue()
    (values,) = epoch(4, lambda i: queue.put(bytes(1 << 20)) or i, batch_size=2, num_workers=1)
    assert list(values) == [0, 1, 2, 3]


def test_closing_leaves_no_shared_lock_taken(capfd):
    lock = multiprocessing.get_context("fork").Lock()

    def make(i):
        with lock:
            time.sleep(0.001)
        return i

    for _ in range(10):
        with load(1000, make, batch_size=8, num_workers=4) as loader:
            next(iter(loader))
        assert lock.acquire(block=False)
        lock.release()
    assert capfd.readouterr().err == ""


def test_a_consumer_that_handles_sigterm_can_close_at_once():
    program = """
import signal, loaderd
signal.signal(signal.SIGTERM, print)
for _ in range(10):
    with loaderd.Loader(range(8), batch_size=2, num_workers=1) as loader:
        len(loader)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=DEADLINE_S)


def deadly_at(*bad):
    return lambda i: os.kill(os.getpid(), signal.SIGKILL) if i in bad else i


def test_a_sample_that_keeps_killing_workers_is_named(capfd):
    with pytest.raises(ValueError, match="sample 13: 3 workers in a row died"):
        epoch(20, deadly_at(13), batch_size=10, num_workers=2)
    assert "was killed by signal 9" in capfd.readouterr().err


def test_deadly_samples_follow_on_error_even_the_first():
    with load(6, deadly_at(0, 4), batch_size=6, num_workers=2, on_error="replace", prefetch=1) as loader:
        batch = loader.peek()
    assert (list(batch[0]), list(np.flatnonzero(~batch.valid))) == ([1, 1, 2, 3, 5, 5], [0, 4])


def test_workers_keep_the_datasets_files_but_no_socket(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(8)))
    near, far = socket.socketpair()
    with near, far, open(tmp_path / "data", "rb") as file:

        def make(index):
            with os.scandir("/proc/self/fd") as entries:
                sockets = [int(e.name) > 2 and os.readlink(e).startswith("socket:") for e in entries]
            return os.pread(file.fileno(), 1, index)[0], sum(sockets)

        with load(8, make, batch_size=4, num_workers=2) as loader:
            values, sockets = joined(loader)
            near.close()
            far.settimeout(DEADLINE_S)
            assert far.recv(1) == b""
    assert (list(values), set(sockets)) == (list(range(8)), {1})


def test_workers_write_into_the_daemons_memory_and_none_of_dev_shm():
    def mapped(part):
        return {line for line in Path("/proc/self/maps").read_text().splitlines() if part in line}

    inherited = mapped("/dev/shm")  # Such as other tests' semaphores.

    def make(_):
        return len(mapped("/memfd:loaderd (")), len(mapped("/dev/shm") - inherited)

    slots, shm = epoch(4, make, batch_size=2, num_workers=2)
    assert slots.all()
    assert not shm.any()


def test_ctrl_c_spares_workers_and_the_consumers_own_sample():
    with load(100, whose, batch_size=2, num_workers=1, prefetch=1) as loader:
        _, (worker, _), (supervisor, _) = loader.peek()
        os.kill(worker, signal.SIGINT)
        os.kill(supervisor, signal.SIGINT)
        assert set(joined(loader)[1]) == {worker}

    interruptions = [KeyboardInterrupt()]

    def make(index):
        if index == 2 and interruptions:
            raise interruptions.pop()
        return index

    with load(4, make, batch_size=4) as loader:
        with pytest.raises(KeyboardInterrupt):
            loader.peek()
        assert list(joined(loader)[0]) == [0, 1, 2, 3]


@pytest.fixture
def ctl(daemon, tmp_path):
    return Ctl(tmp_path, daemon)


def test_closing_ends_a_sample_that_hangs(ctl):
    hung = multiprocessing.get_context("fork").RawValue("q")

    def make(i):
        if i == 3:
            hung.value = os.getpid()
            signal.pause()
        return i

    with load(4, make, batch_size=2, num_workers=1) as loader:
        len(loader)
        worker = wait_for(lambda: hung.value, "the sample")
    assert not is_running(worker)
    wait_for(lambda: not ctl.streams(), "the stream's end")


def test_the_status_says_when_python_is_the_limit(ctl):
    seen = multiprocessing.Event()

    def make(index):
        assert index == 0 or seen.wait(DEADLINE_S)
        return index

    with load(4, make, batch_size=2, num_workers=1) as loader, ThreadPoolExecutor(1) as thread:
        len(loader)  # Forked while loaderctl starts, the workers would hold its pipes open.
        batch = thread.submit(loader.peek)
        try:
            wait_for(lambda: [stream.get("limit") for stream in ctl.streams()] == ["python"], "the limit")
        finally:
            seen.set()
        assert list(batch.result()[0]) == [0, 1]


def test_discarded_loaders_leave_no_process_or_descriptor(daemon, ctl):
    def descriptors():
        gc.collect()
        wait_for(lambda: not ctl.streams(), "the streams' end")
        return len(os.listdir("/proc/self/fd")), len(os.listdir(f"/proc/{daemon.pid}/fd"))

    epoch(4, whose, batch_size=2, num_workers=2)
    before = descriptors()
    pids = {
        pid
        for n in range(6)
        for part in load(4, whose, batch_size=2, num_workers=n % 3).peek()[1:]
        for pid in part
    }
    wait_for(lambda: all(now <= then for now, then in zip(descriptors(), before, strict=True)), "descriptors")
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids - {os.getpid(), os.getppid()})


TRAINER = """
import os, sys, loaderd

class Dataset:
    def __len__(self):
        return 400
    def __getitem__(self, index):
        return index, os.getpid(), os.getppid()

workers, seen, pids = int(sys.argv[1]), [], set()
for batch in loaderd.Loader(Dataset(), batch_size=10, num_workers=workers, prefetch=2):
    seen += batch[0].tolist()
    pids |= {*batch[1].tolist(), *batch[2].tolist()}
    if batch.step == 9:
        print(*pids, flush=True)
        input()
assert seen == list(range(400)), seen
assert len(pids) <= max(workers, 1) + 1, pids
"""


@contextlib.contextmanager
def paused_trainer(ctl, num_workers):
    """Gives the process and those that made its samples. A line on its input lets it finish."""
    command = [sys.executable, "-c", TRAINER, str(num_workers)]
    with subprocess.Popen(command, env=ctl.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        try:
            yield trainer, [int(word) for word in trainer.stdout.readline().split()]
        finally:
            trainer.kill()


def finish(trainer):
    trainer.communicate(b"\n", timeout=DEADLINE_S)
    assert trainer.returncode == 0


def test_a_killed_trainer_takes_its_workers_stream_and_daemon_along(tmp_path):
    ctl = Ctl(tmp_path)
    with paused_trainer(ctl, 2) as (trainer, workers):
        trainer.kill()
    with paused_trainer(ctl, 2) as (trainer, _):
        assert len(workers) >= 2
        wait_until_gone(workers)
        wait_for(lambda: [stream["pid"] for stream in ctl.streams()] == [trainer.pid], "one stream")
        (daemon,) = ctl.json("status")["daemons"]
        finish(trainer)
    wait_until_gone([daemon["pid"]])


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_same_workers_go_on_after_the_daemon_is_killed(tmp_path, num_workers):
    ctl = Ctl(tmp_path)
    with paused_trainer(ctl, num_workers) as (trainer, _):
        (daemon,) = ctl.json("status")["daemons"]
        os.kill(daemon["pid"], signal.SIGKILL)
        finish(trainer)
    ctl.run("stop")
