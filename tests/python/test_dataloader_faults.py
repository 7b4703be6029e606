"""What DataLoader has and PyTorch's lacks: it outlasts workers and the daemon, and says what went wrong."""

import gc
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import loaderd
import numpy as np
import pytest
import torch
from dataloader_helpers import REAL_GPU, Numbers, Shards, devices
from harness import Ctl, Daemon, wait_for
from loader_helpers import finish, python, run
from torch.utils import data

pytestmark = [pytest.mark.filterwarnings("ignore:.*(worker processes in total|pin_memory)")]
WIDTH = 20_000  # Rows of int64 that are too large to be copied out of their buffer.


def firsts(batches):
    """Each batch's samples, once it is sure that their rows are whole."""
    assert all(torch.equal(batch, batch[:, :1].expand_as(batch)) for batch in batches)
    return torch.cat([batch[:, 0] for batch in batches]).tolist()


class Unusual(KeyError):
    pass


class Raises(Numbers):
    def __getitem__(self, index):
        class Local(ArithmeticError):
            pass

        if index in (1, 3):
            raise (Unusual if index == 1 else Local)(f"no sample {index}")
        return index


def test_an_exception_keeps_its_type_and_the_loop_may_go_on():
    batches = iter(loaderd.DataLoader(Raises(5), num_workers=2))
    assert int(next(batches)) == 0
    with pytest.raises(Unusual, match="no sample 1"):
        next(batches)
    assert int(next(batches)) == 2
    with pytest.raises(ArithmeticError, match="(?s)__getitem__.*no sample 3"):
        next(batches)
    assert [int(batch) for batch in batches] == [4]


def test_what_cannot_be_pickled_is_an_error_that_names_the_batch():
    batches = iter(
        loaderd.DataLoader(Numbers(2), num_workers=1, collate_fn=lambda s: s[0] and threading.Lock())
    )
    assert next(batches) == 0
    with pytest.raises(pickle.PicklingError, match="batch 1 cannot leave its worker.*num_workers=0"):
        next(batches)
    with pytest.raises(pickle.PicklingError, match="indices of batch 0"):
        iter(loaderd.DataLoader(Numbers(2), sampler=[threading.Lock()], num_workers=1))


class Deadly(Numbers):
    """Sample 5 kills so many workers. Each notes its death in a file."""

    def __init__(self, folder, deaths):
        super().__init__(16, WIDTH)
        self.note, self.deaths = folder / "deaths", deaths
        self.note.touch()

    def __getitem__(self, index):
        if index == 5 and self.note.stat().st_size < self.deaths:
            with self.note.open("a") as note:
                note.write("x")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index) + int(torch.randint(1000, ())) * 100


@pytest.mark.parametrize("device", devices)
def test_a_dead_worker_is_replaced_and_its_batches_come_out_the_same(tmp_path, device):
    def epoch(deaths):
        torch.manual_seed(0)
        return firsts(list(loaderd.DataLoader(Deadly(tmp_path, deaths), 2, num_workers=2, device=device)))

    expected = epoch(0)
    with pytest.warns(UserWarning, match="killed by signal 9"):
        assert epoch(2) == expected


def test_a_batch_that_keeps_killing_workers_is_named(tmp_path):
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="signal 9.*making batch 2"):
        list(loaderd.DataLoader(Deadly(tmp_path, 99), 2, num_workers=2))


class DiesHalfway(Shards):
    def __iter__(self):
        yield 0
        os._exit(3)


def test_an_iterable_without_a_state_is_not_started_again_in_silence():
    with pytest.raises(RuntimeError, match="status 3.*state_dict"):
        list(loaderd.DataLoader(DiesHalfway(2), num_workers=1))


class Gated(Numbers):
    """Each sample waits for a byte."""

    def __init__(self, size):
        super().__init__(size)
        self.gate, self.opener = os.pipe()

    def __getitem__(self, index):
        os.read(self.gate, 1)
        return index


def test_a_timeout_names_the_batch_and_loses_nothing():
    dataset = Gated(2)
    batches = iter(loaderd.DataLoader(dataset, num_workers=1, timeout=0.05))
    with pytest.raises(RuntimeError, match="timed out.*worker 0.*batch 0"):
        next(batches)
    os.write(dataset.opener, b"xx")
    batches._timeout = 0
    assert [int(batch) for batch in batches] == [0, 1]


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("device", devices)
def test_batches_that_are_kept_never_change(device, pin_memory):
    loader = loaderd.DataLoader(Numbers(120, WIDTH), 3, num_workers=2, pin_memory=pin_memory, device=device)
    kept = [batch[1:] for number, batch in enumerate(loader) if number % 5 == 0]
    everything = list(loader)
    assert firsts(kept) == [i for i in range(120) if i % 15 in (1, 2)]
    assert firsts(everything) == list(range(120))
    assert all(batch.is_pinned() == (pin_memory and REAL_GPU and not device) for batch in everything)
    assert loader._transport().account.slots <= 4 + 4 + 2


@pytest.mark.gpu
@pytest.mark.skipif(not REAL_GPU, reason="needs a real GPU: make test-gpu")
@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_buffer_is_not_reused_under_work_that_lags_on_another_stream(device):
    loader = loaderd.DataLoader(Numbers(400, WIDTH), 8, num_workers=2, pin_memory=True, device=device)
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in loader:
            torch.cuda._sleep(20_000_000)
            copies.append(batch.to("cuda", non_blocking=True, copy=True))
    torch.cuda.synchronize()
    assert firsts(copies) == list(range(400))


def test_a_forked_child_keeps_the_batch_that_it_inherited():
    batches = iter(loaderd.DataLoader(Numbers(40, WIDTH), 2, num_workers=1))
    kept, (gate, opener) = [next(batches)], os.pipe()

    def check():
        os.read(gate, 1)
        assert firsts(kept) == [0, 1]

    child = torch.multiprocessing.get_context("fork").Process(target=check)
    child.start()
    kept.clear()
    assert [int(batch[0, 0]) for batch in batches] == list(range(2, 40, 2))
    os.write(opener, b"x")
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("loader", ["DataLoader", "Loader"])
def test_a_worker_never_collects_the_consumers_garbage(loader):
    """A CUDA tensor that is freed in a forked child aborts it, as this garbage does."""
    program = f"""
import gc, os, loaderd
consumer = os.getpid()

class Fatal:
    def __del__(self):
        if os.getpid() != consumer:
            os.abort()

def litter():
    garbage = Fatal()
    garbage.cycle = garbage

os.register_at_fork(before=litter, after_in_child=lambda: [[] for _ in range(50_000)])
batches = loaderd.{loader}(range(4), batch_size=2, num_workers=1)
print(sum(int(row.sum()) for batch in batches for row in batch), gc.isenabled())
"""
    with python("-W", "error::UserWarning", "-c", program) as process:
        assert finish(process).split() == ["6", "True"]


@pytest.mark.parametrize("dataset", [Numbers(4), Shards(4)], ids=["map", "iterable"])
def test_workers_start_while_other_threads_draw_random_numbers(dataset):
    stop = threading.Event()

    def draw(many):
        while not stop.is_set():
            many(200_000)

    def epoch(kind):
        return [batch.tolist() for batch in kind(dataset, 2, num_workers=2, timeout=60)]

    expected = epoch(data.DataLoader)
    with ThreadPoolExecutor() as threads:
        for many in (np.random.rand, torch.rand):
            threads.submit(draw, many)
        try:
            assert [epoch(loaderd.DataLoader) for _ in range(3)] == [expected] * 3
        finally:
            stop.set()


def test_a_worker_that_meets_a_held_lock_starts_again_unnoticed(monkeypatch, tmp_path, recwarn):
    def hang_twice():
        if len(list(tmp_path.iterdir())) < 2:
            (tmp_path / str(os.getpid())).touch()
            signal.pause()

    expected = [batch.tolist() for batch in data.DataLoader(Shards(4), 2, num_workers=1)]
    monkeypatch.setattr(loaderd._fork, "_locks_pass", hang_twice)
    assert [batch.tolist() for batch in loaderd.DataLoader(Shards(4), 2, num_workers=1)] == expected
    assert len(list(tmp_path.iterdir())) == 2
    assert not [warning for warning in recwarn if "takes over" in str(warning.message)]


def test_a_samplers_exception_costs_no_batch_that_was_ready():
    def sampler():
        yield from range(4)
        raise Unusual

    seen = []
    with pytest.raises(Unusual):
        for batch in (
            batches := iter(loaderd.DataLoader(Numbers(4), None, sampler=sampler(), num_workers=1))
        ):
            seen.append(batch)
    assert seen + list(batches) == [0, 1, 2, 3]


def test_epochs_that_are_left_at_once_do_not_pile_up():
    loader = loaderd.DataLoader(Numbers(8), num_workers=2, persistent_workers=True)
    for _ in range(400):
        iter(loader)
    assert [int(batch) for batch in loader] == list(range(8)) and loader._transport().account.slots <= 5


def shared_files(samples):
    batch = data.default_collate(samples)
    return batch, "/dev/shm/torch" in Path("/proc/self/maps").read_text()


def test_nothing_lies_in_dev_shm_and_no_thread_pins():
    before = {thread.name for thread in threading.enumerate()}
    for batch, in_shm in loaderd.DataLoader(
        Numbers(8, WIDTH), 4, num_workers=1, collate_fn=shared_files, pin_memory=True
    ):
        assert not in_shm and not batch.is_shared()
        assert {thread.name for thread in threading.enumerate()} - before <= {"loaderd-report"}


def test_a_dropped_loader_leaves_nothing_behind():
    """It has a process of its own, since the tracebacks of other tests keep their loaders."""
    run(f"""
        import gc, time, torch

        def held():
            gc.collect()
            with open("/proc/self/maps") as maps:
                mapped = maps.read().count("loaderd-batch")
            return mapped, len(os.listdir("/proc/self/fd")), len(torch.multiprocessing.active_children())

        before, rows = held(), torch.arange(40)[:, None].expand(40, {WIDTH})
        for persistent in (False, True):
            loader = loaderd.DataLoader(rows, 2, num_workers=2, persistent_workers=persistent)
            for _ in range(5):
                assert next(iter(loader)).equal(rows[:2])
            assert torch.cat(list(loader)).equal(rows)
            assert held() != before and loader._transport().account.slots <= 12
            del loader
            while held() != before:
                time.sleep(0.01)
    """)


def test_an_interrupt_at_any_line_gives_no_wrong_batch_and_no_hang():
    package = os.path.dirname(loaderd.__file__)
    loader = loaderd.DataLoader(Numbers(8, WIDTH), 2, num_workers=1, persistent_workers=True, timeout=60)
    for nth in range(10_000):
        batches, lines = iter(loader), 0

        def trace(frame, event, _, nth=nth):
            nonlocal lines
            lines += event == "line"
            if lines > nth:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.startswith(package) else None

        seen = [next(batches)]
        try:
            sys.settrace(trace)
            next(batches)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        try:
            seen += batches
        except RuntimeError as error:
            assert "call iter(loader) again" in str(error)
        else:
            assert firsts(seen) == list(range(8)), f"line {nth}"
    assert 50 < nth < 9999


def test_an_interrupt_in_a_sample_without_workers_loses_no_batch():
    class Interrupted(Numbers):
        pending = True

        def __getitem__(self, index):
            if index == 3 and Interrupted.pending:
                Interrupted.pending = False
                raise KeyboardInterrupt
            return index

    loader, resumed = loaderd.DataLoader(Interrupted(6), 2), loaderd.DataLoader(Interrupted(6), 2)
    batches = iter(loader)
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat(list(batches)).tolist() == torch.cat(list(resumed)).tolist() == [2, 3, 4, 5]


def own_streams(ctl):
    return [stream for stream in ctl.streams() if stream["pid"] == os.getpid()]


def test_the_daemon_may_die_and_its_successor_shows_the_loader(monkeypatch, tmp_path):
    with Daemon() as first:
        monkeypatch.setenv("LOADERD_SOCKET", first.socket)
        batches = iter(loaderd.DataLoader(Numbers(100_000, 2), num_workers=1))
        seen = [next(batches)]
        wait_for(lambda: own_streams(Ctl(tmp_path, first)), "the stream")
        first.expected_status = -signal.SIGKILL
        first.process.kill()
        first.process.wait()
        seen += [next(batches) for _ in range(20)]
        with Daemon(socket=first.socket) as second:
            ctl = Ctl(tmp_path, second)
            (stream,) = wait_for(lambda: own_streams(ctl), "the stream")
            assert stream["name"] == "DataLoader(Numbers)" and stream["batches"] == len(seen)
            assert "DataLoader(Numbers)" in ctl.run("status", "--prometheus").stdout
            assert "num_workers" in ctl.fails("tune", stream["id"], "prefetch=3")
            ctl.run("stop", stream["id"])
            with pytest.raises(OSError, match="loaderctl stop"):
                wait_for(lambda: seen.append(next(batches)), "the stop")
    assert firsts(seen) == list(range(len(seen)))


@pytest.mark.parametrize(("workers", "advice"), [(0, "set num_workers"), (1, "raise num_workers")])
def test_a_starved_loop_is_told_so_and_an_idle_one_is_not(daemon, tmp_path, workers, advice):
    dataset, ctl = Gated(1), Ctl(tmp_path, daemon)
    loader = loaderd.DataLoader(dataset, num_workers=workers)
    loop = threading.Thread(target=next, args=(iter(loader),))
    loop.start()

    def verdict(limit):
        return next(
            (s for s in own_streams(ctl) if s["name"] == "DataLoader(Gated)" and s["limit"] == limit), None
        )

    assert (
        advice
        in wait_for(lambda: (s := verdict("python")) and s["wait_share"] > 0.95 and s, "a verdict")["advice"]
    )
    os.write(dataset.opener, b"x")
    loop.join()
    assert wait_for(lambda: verdict("consumer"), "a verdict")["batches"] == 1


def test_a_tight_budget_means_less_prefetch_and_a_batch_beyond_it_is_an_error(monkeypatch, tmp_path):
    with Daemon({"host_budget_bytes": "2 MiB"}) as daemon:
        monkeypatch.setenv("LOADERD_SOCKET", daemon.socket)
        loader = loaderd.DataLoader(Numbers(120, WIDTH), 4, num_workers=3)
        with pytest.warns(UserWarning, match="prefetches fewer"):
            assert firsts(list(loader)) == list(range(120))
        assert (
            0 < Ctl(tmp_path, daemon).json("status")["daemons"][0]["budgets"]["host"]["used_bytes"] <= 2 << 20
        )
        del loader
        wait_for(lambda: gc.collect() < 0 or not Ctl(tmp_path, daemon).streams(), "the loader's end")
        batches = iter(
            loaderd.DataLoader(Numbers(30, WIDTH), batch_sampler=[[0], range(30), [1]], num_workers=1)
        )
        assert firsts([next(batches)]) == [0]
        with pytest.raises(MemoryError, match="batch 1 needs.*host_budget_bytes"):
            next(batches)
        assert firsts(list(batches)) == [1]


@pytest.mark.gpu
@pytest.mark.skipif(not REAL_GPU, reason="needs a real GPU: make test-gpu")
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("width", [1, 2048, WIDTH])
def test_without_workers_a_reused_tensor_arrives_behind_a_busy_gpu(width, pinned):
    reused = torch.empty(1, width, dtype=torch.int64, pin_memory=pinned)
    loader = loaderd.DataLoader(range(8), None, collate_fn=reused.fill_, device="cuda")
    assert firsts(list(loader)) == list(range(8))  # The allocators now have their memory.
    torch.cuda._sleep(4_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    batches = list(loader)
    assert not busy.query() and firsts(batches) == list(range(8))
