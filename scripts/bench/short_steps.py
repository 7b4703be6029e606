"""Steps so short that anything the loader does to the trainer shows."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import loaderd
import torch
from measure import Bench, start_daemon
from throughput import Rows
from trials import Result, isolated
from workloads import Arrays

STEPS_MS = (1, 5)
BATCHES_KIB = (1, 16, 128, 1024)
ROWS = 8


def _graph(bench: Bench, step_s: float) -> Callable[[], None]:
    """Replays a chain of small matrix products that takes about this long."""
    left, right, out = torch.ones(3, 1024, 1024, dtype=torch.float16, device=bench.device)
    torch.mm(left, right, out=out)  # cuBLAS cannot start during a capture.
    products = 100
    for _ in range(3):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(products):
                torch.mm(left, right, out=out)
        products = max(1, round(products * step_s / _step_s(bench, graph.replay, 20)))
    return graph.replay


def _step_s(bench: Bench, step: Callable[[], object], steps: int) -> float:
    bench.settle()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    bench.settle()
    return (time.perf_counter() - started) / steps


def _trial(bench: Bench, workload: Arrays, step_s: float) -> Result:
    """Each way fills the graph's input, and they take turns."""
    start_daemon(bench.data.folder)
    replay = _graph(bench, step_s)
    batches = loaderd.Loader(device=bench.device, **workload.keywords).steps()
    lent = loaderd.Loader(device=bench.device, copy=False, **workload.keywords).steps()
    (resident,) = next(batches)
    static = resident.clone()
    pinned = itertools.cycle(
        [torch.empty_like(resident, device="cpu", pin_memory=bench.gpu) for _ in range(8)]
    )
    sources: dict[str, Callable[[], torch.Tensor]] = {
        "resident_s": lambda: resident,
        "pinned_s": pinned.__next__,
        "fed_s": lambda: next(batches)[0],
        "lent_s": lambda: next(lent)[0],
    }

    def step(source: Callable[[], torch.Tensor]) -> None:
        static.copy_(source(), non_blocking=True)
        replay()

    steps = max(round(bench.window_s / step_s), 1)
    times: dict[str, list[float]] = {name: [] for name in sources}
    for _ in range(bench.windows):
        for name, source in sources.items():
            # Uses up what was prefetched meanwhile.
            _step_s(bench, partial(step, source), 64 if name in ("fed_s", "lent_s") else 8)
            times[name].append(_step_s(bench, partial(step, source), steps))
    medians = {name: statistics.median(each) for name, each in times.items()}
    return medians | {"right": workload.is_right([static])}


def section(bench: Bench) -> Rows:
    for kib in BATCHES_KIB if bench.gpu else ():
        workload = Arrays(f"steps-{kib}", {"x": ("u1", (kib * 1024 // ROWS,))}, 2048, ROWS, bench.data.folder)
        workload.write()
        for step_ms in STEPS_MS:
            yield f"{step_ms} ms, {kib} KiB", isolated(partial(_trial, bench, workload, step_ms / 1e3))
