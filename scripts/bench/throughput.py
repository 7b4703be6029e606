"""Rates of loaderd and its peers on each workload, and the ceiling."""

from __future__ import annotations

import collections
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import loaderd
import peers
import torch
from measure import Batches, Bench, measure, start_daemon, streams_status
from trials import Result, confined, in_turns, isolated
from workloads import Arrays, Workload

Rows = Iterator[tuple[str, Result]]


def ceiling(bench: Bench) -> Rows:
    """Copies of 64 MiB: from pinned memory to the GPU, or within the host on all cores."""

    def trial() -> Result:
        source = torch.ones(64 << 20, dtype=torch.uint8, pin_memory=bench.gpu)
        target = source.to(bench.device, copy=True)
        rates = []
        for _ in range(9):
            started = time.perf_counter()
            for _ in range(32):
                target.copy_(source, non_blocking=True)
            bench.settle()
            rates.append(32 * len(source) / (time.perf_counter() - started))
        return {"bytes_per_s": statistics.median(rates)}

    yield "copies", isolated(trial)


def ours(bench: Bench, workload: Workload, config: dict[str, Any] | None = None, **keywords: Any) -> Result:
    """In a trial's process."""
    daemon = start_daemon(bench.data.folder, **(config or {}))
    keywords = workload.keywords | {"device": bench.device} | keywords
    result = measure(bench, workload, lambda: loaderd.Loader(**keywords).steps())
    status = streams_status()[-1]
    with open(f"/proc/{daemon.pid}/status") as lines:
        private_bytes = next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))
    return result | {
        "setting": status["fields"][0]["route"],
        "daemon_private_bytes": private_bytes,
        "daemon_loaded_driver": "libcuda" in Path(f"/proc/{daemon.pid}/maps").read_text(),
    }


def best(
    bench: Bench,
    workload: Workload,
    start: Callable[[int], Batches],
    counts: Iterable[int],
    cores: int | None = None,
) -> Result:
    """A peer at the fastest of several worker counts."""
    results = [
        confined(cores, partial(measure, bench, workload, partial(start, count), count))
        | {"setting": f"{count} workers"}
        for count in sorted({max(count, 1) for count in counts})
    ]
    fastest = max(results, key=lambda result: result.get("rows_per_s", 0))
    return fastest | {"tried": {result["setting"]: result.get("rows_per_s") for result in results}}


def installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:
        return False


def reference(name: str, bench: Bench) -> Rows:
    workload, cores = bench.data.get(name), bench.cores
    decoding = {"image_cache_bytes": 0}  # The few images of `jpeg` would all be cached at once.
    yield "loaderd", isolated(lambda: ours(bench, workload, decoding))
    yield "loaderd, copy=False", isolated(lambda: ours(bench, workload, decoding, copy=False))
    if name == "large" and bench.gpu:
        yield "loaderd, staged", isolated(lambda: ours(bench, workload, {"pin_budget_bytes": 0}))
        yield "loaderd, consumer copies", isolated(lambda: ours(bench, workload, copier="consumer"))
    arrays = isinstance(workload, Arrays)
    counts = (cores // 4, cores // 2, cores - 1) if arrays else (cores // 2, cores)
    yield "DataLoader", best(bench, workload, partial(peers.data_loader, bench, workload), counts)
    if arrays:
        yield (
            "hand-tuned",
            best(bench, workload, partial(peers.hand_tuned, bench, workload), (cores // 8, *counts)),
        )
    if installed("spdl.pipeline"):
        yield "SPDL", best(bench, workload, partial(peers.spdl, bench, workload), counts)


def small_on(cores: int, bench: Bench) -> Rows:
    if cores < bench.cores:
        workload = bench.data.get("small")
        yield "loaderd", confined(cores, lambda: ours(bench, workload))
        threads = partial(peers.hand_tuned, bench, workload)
        yield "hand-tuned", best(bench, workload, threads, range(2, cores + 1), cores)


def python_dataset(name: str, bench: Bench) -> Rows:
    """The same Python object and the same number of workers under both loaders."""
    workload = bench.data.get(name)
    if name == "jpeg":
        workload = replace(workload, row_bytes=4 * workload.row_bytes)  # ToTensor gives float32.
        bench = replace(bench, window_s=10 * bench.window_s)  # A worker's batch takes a second.
    workers = max(bench.cores // 2, 1) if name == "large" else bench.cores

    def trial() -> Result:
        return ours(
            bench, workload, data=peers.dataset(workload, as_float=True), fields=None, num_workers=workers
        )

    def peer() -> Result:
        start = partial(peers.data_loader, bench, workload, workers, as_float=True)
        return measure(bench, workload, start, workers) | {"setting": f"{workers} workers"}

    for loader, result in zip(("loaderd", "DataLoader"), in_turns([trial, peer]), strict=True):
        result.pop("pss_bytes", None)  # Each would be charged only its share of the files that both map.
        yield loader, result


def table(cores: int | None, bench: Bench) -> Rows:
    """loaderd is asked for two more gathers before one is taken."""
    if cores and cores >= bench.cores:
        return
    workload = bench.data.get("table")

    def id_sets(device: str = "cpu") -> list[torch.Tensor]:
        return [torch.randint(workload.samples, (workload.batch_size,), device=device) for _ in range(8)]

    def gathers(sets: list[torch.Tensor]) -> Batches:
        features = loaderd.Table(workload.paths, max_rows=workload.batch_size, device=bench.device)
        asked = map(features.gather, itertools.cycle(sets))
        ahead = collections.deque(itertools.islice(asked, 2))
        for pending in asked:
            ahead.append(pending)
            yield ahead.popleft().result()

    def trial(ids_device: str) -> Result:
        start_daemon(bench.data.folder)
        return measure(bench, workload, partial(gathers, id_sets(ids_device)))

    def kernel() -> Result:
        import pinned_gather  # Triton comes only with PyTorch's builds for GPUs.

        return measure(bench, workload, partial(pinned_gather.batches, workload, id_sets(bench.device)))

    def peer(buffers: int) -> Result:
        torch.set_num_threads(bench.cores)
        return measure(bench, workload, partial(peers.index_select, bench, workload, id_sets(), buffers))

    trials: dict[str, Callable[[], Result]] = {
        "loaderd": partial(trial, "cpu"),
        "index_select": partial(peer, 1),
        "index_select, overlapped": partial(peer, 2),
    }
    if bench.gpu:
        trials |= {"loaderd, ids on the GPU": partial(trial, bench.device), "gather kernel": kernel}
    for name, each in trials.items():
        yield name, confined(cores, each)
