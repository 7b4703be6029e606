"""Measures the rate, processor time and memory of all that a trial starts."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import loaderd
import psutil
import torch
from trials import Result, clock
from workloads import Catalogue

PROGRAMS = Path(loaderd.__file__).parent
Batches = Iterator[Sequence[torch.Tensor]]

# Loaders last until their trial's process ends: dropping one may wait for its workers.
_alive: list[Batches] = []


class Checked(Protocol):
    """What a measurement must know of its data."""

    @property
    def samples(self) -> int: ...
    @property
    def batch_size(self) -> int: ...
    @property
    def row_bytes(self) -> int: ...
    def is_right(self, batch: Sequence[Any], /) -> bool: ...


@dataclass(frozen=True)
class Bench:
    """What all trials of a run share."""

    data: Catalogue
    device: str
    window_s: float
    windows: int

    @property
    def gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def cores(self) -> int:
        return len(os.sched_getaffinity(0))

    def settle(self) -> None:
        """Waits for the GPU. The first call makes the context, which no trial is charged for."""
        if self.gpu:
            torch.cuda.synchronize()


def start_daemon(folder: Path, **config: Any) -> subprocess.Popen[bytes]:
    """A daemon for this trial, which ends with it."""
    socket = f"@loaderd-bench-{uuid.uuid4().hex}"
    with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".json") as file:
        json.dump(config, file)
        file.flush()
        daemon = subprocess.Popen(
            [PROGRAMS / "loaderd", "--socket", socket, "--config", file.name], stderr=subprocess.PIPE
        )
        line = daemon.stderr.readline() if daemon.stderr else b""
    if b"listening on" not in line:
        raise RuntimeError(line.decode())
    os.environ["LOADERD_SOCKET"] = socket
    return daemon


def streams_status() -> list[Result]:
    text = subprocess.run(
        [PROGRAMS / "loaderctl", "status", "--json"], check=True, capture_output=True
    ).stdout
    return list(json.loads(text)["daemons"][0]["streams"])


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _cpu_s() -> tuple[float, float]:
    """In all, and without the consumer."""
    each = [float(sum(process.cpu_times()[:2])) for process in _family()]
    return sum(each), sum(each[1:])


def _wake_ups() -> int:
    statuses = (path for process in _family() for path in Path(f"/proc/{process.pid}/task").glob("*/status"))
    return sum(int(path.read_text().split("\nvoluntary_ctxt_switches:")[1].split()[0]) for path in statuses)


def memory_bytes() -> Result:
    """Proportional set sizes over this process and its descendants: in all, and without files' pages."""
    sizes = {"Pss:": 0, "Pss_File:": 0}
    for process in _family():
        for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
            key, value, *_ = line.split()
            if key in sizes:
                sizes[key] += int(value) << 10
    return {"pss_bytes": sizes["Pss:"], "own_pss_bytes": sizes["Pss:"] - sizes["Pss_File:"]}


def rows_per_s(bench: Bench, batches: Batches, rows: int, seconds: float, burst: int = 1) -> float:
    """Workers that each make whole batches deliver in bursts, so only whole bursts are counted."""
    started, count = clock(), 0
    while count % burst or clock() - started < seconds:
        next(batches)
        count += 1
    bench.settle()
    return count * rows / (clock() - started)


def measure(bench: Bench, workload: Checked, start: Callable[[], Batches], burst: int = 1) -> Result:
    """Starts a loader, lets it warm up, and measures it over several windows."""
    bench.settle()
    started = clock()
    batches = start()
    _alive.append(batches)
    first = next(batches)
    bench.settle()
    first_batch_s = clock() - started
    right = workload.is_right(first)
    # Whatever was prefetched during that check is used up here.
    rows_per_s(bench, batches, workload.batch_size, 2 * bench.window_s, 2 * burst)

    wake_ups = _wake_ups()
    started, cpu_s = clock(), _cpu_s()
    rates = [
        rows_per_s(bench, batches, workload.batch_size, bench.window_s, burst) for _ in range(bench.windows)
    ]
    seconds = clock() - started
    all_s, others_s = (after - before for after, before in zip(_cpu_s(), cpu_s, strict=True))
    count = statistics.mean(rates) * seconds / workload.batch_size
    return {
        "rows_per_s": statistics.median(rates),
        "spread": (max(rates) - min(rates)) / statistics.median(rates),
        "bytes_per_s": statistics.median(rates) * workload.row_bytes,
        "cores": all_s / seconds,
        "cpu_s_a_batch": all_s / count,
        "background_cpu_s_a_batch": others_s / count,
        "wake_ups_a_batch": (_wake_ups() - wake_ups) / count,
        "first_batch_s": first_batch_s,
        **memory_bytes(),
        "right": right and workload.is_right(next(batches)),
    }
