"""What a rate does not show: the trainer's step, sharing, latencies and growth."""

from __future__ import annotations

import json
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import loaderd
import peers
import torch
import torchvision
from measure import PROGRAMS, Batches, Bench, measure, memory_bytes, rows_per_s, start_daemon, streams_status
from throughput import Rows, ours
from trials import Result, confined, isolated
from workloads import Workload

RANKS = 8
PINNING_S = 1.5  # Enough for `large` to reach the direct route.


def _loader(bench: Bench, workload: Workload, **keywords: Any) -> loaderd.Loader:
    return loaderd.Loader(device=bench.device, **workload.keywords | keywords)


def _resnet(device: str) -> tuple[torch.nn.Module, Callable[..., torch.Tensor]]:
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    return model, lambda x, y: torch.nn.functional.cross_entropy(model(x.permute(0, 3, 1, 2) / 255), y)


def _gpt(device: str) -> tuple[torch.nn.Module, Callable[..., torch.Tensor]]:
    """GPT-2's small size, over 65,536 tokens."""
    with torch.device(device):
        layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, 0, batch_first=True, norm_first=True)
        body = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
        embed, head = torch.nn.Embedding(65536, 768), torch.nn.Linear(768, 65536)
        mask = torch.nn.Transformer.generate_square_subsequent_mask(2048, torch.device(device))

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens.long()
        logits = head(body(embed(tokens), mask, is_causal=True))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())

    return torch.nn.ModuleList([embed, body, head]), loss


def _training_trial(bench: Bench, workload: Workload, build: Any, **keywords: Any) -> Result:
    start_daemon(bench.data.folder, image_cache_bytes=0)
    model, loss = build(bench.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batches = _loader(bench, workload, **keywords).steps()
    resident = next(batches)

    def step_s(source: Callable[[], Any], steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                value = loss(*source())
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        bench.settle()
        return (time.perf_counter() - started) / steps

    # The two take turns. Each starts with steps that are not counted, so the loader gains nothing by resting.
    times: dict[str, list[float]] = {"resident_s": [], "fed_s": []}
    for _ in range(bench.windows):
        for samples, source in zip(times.values(), (lambda: resident, batches.__next__), strict=True):
            step_s(source, 4)
            samples.append(step_s(source, 8))
    return {name: statistics.median(samples) for name, samples in times.items()}


def training(bench: Bench) -> Rows:
    if bench.gpu:
        resnet = partial(_training_trial, bench, bench.data.get("jpeg"), _resnet)
        yield "ResNet-50", isolated(resnet)
        yield "ResNet-50, consumer copies", isolated(partial(resnet, copier="consumer"))
        tokens = replace(bench.data.get("tokens"), batch_size=8)
        yield "GPT", isolated(partial(_training_trial, bench, tokens, _gpt))


def _rates_together(bench: Bench, starts: Sequence[tuple[Workload, Callable[[], Batches]]]) -> list[float]:
    """Each loader's rows a second, in a process of its own. They go on until the trial ends."""
    context = multiprocessing.get_context("fork")
    warm, rates = context.Barrier(len(starts) + 1, timeout=120), context.Queue()

    def main(number: int, workload: Workload, start: Callable[[], Batches]) -> None:
        bench.settle()
        batches = start()
        next(batches)
        warm.wait()
        rows_per_s(bench, batches, workload.batch_size, max(2 * bench.window_s, PINNING_S))
        rates.put((number, rows_per_s(bench, batches, workload.batch_size, bench.windows * bench.window_s)))
        for _ in batches:
            pass

    for number, each in enumerate(starts):
        context.Process(target=main, args=(number, *each)).start()
    warm.wait()
    return [rate for _, rate in sorted(rates.get(timeout=120) for _ in starts)]


def _ranks_trial(bench: Bench, workload: Workload, start: Callable[[int], Batches], ranks: int) -> Result:
    each = _rates_together(bench, [(workload, partial(start, rank)) for rank in range(ranks)])
    return {"rows_per_s": sum(each), "least_fair_share": min(each) / statistics.mean(each), **memory_bytes()}


def routes(bench: Bench) -> Rows:
    """`large` takes the direct route and `small` the staged one. Either alone nearly fills the link."""

    def trial(workloads: Sequence[Workload]) -> Result:
        start_daemon(bench.data.folder)
        starts = [(each, _loader(bench, each, copy=False).steps) for each in workloads]
        rates = zip(workloads, _rates_together(bench, starts), strict=True)
        found = sorted(stream["fields"][0]["route"] for stream in streams_status())
        return {f"{each.name}_bytes_per_s": rate * each.row_bytes for each, rate in rates} | {
            "right": found == ["direct", "staged"]
        }

    if bench.gpu:
        yield "together", isolated(partial(trial, [bench.data.get("large"), bench.data.get("small")]))


def sharing(bench: Bench) -> Rows:
    """Ranks of `large` on one daemon and one device."""
    workload = bench.data.get("large")

    def trial(world: int) -> Result:
        start_daemon(bench.data.folder)
        return _ranks_trial(
            bench, workload, lambda rank: _loader(bench, workload, rank=rank, world=world).steps(), world
        )

    def data_loader(_: int) -> Batches:
        return peers.data_loader(bench, workload, max(bench.cores // RANKS, 1))

    yield "one rank", isolated(partial(trial, 1))
    yield "eight ranks", isolated(partial(trial, RANKS))
    yield "eight DataLoaders", isolated(partial(_ranks_trial, bench, workload, data_loader, RANKS))


def _boundary_trial(bench: Bench, workload: Workload) -> Result:
    start_daemon(bench.data.folder)
    loader = _loader(bench, workload, subset=[0, min(workload.samples, 100 * workload.batch_size)])
    first_steps: list[float] = []
    other_steps: list[float] = []
    last = time.perf_counter()
    for _ in range(100):
        steps = first_steps
        for _ in loader:
            now = time.perf_counter()
            steps.append(now - last)
            last, steps = now, other_steps
    return {
        "boundary_s": statistics.median(first_steps[1:]),
        "others_p99_s": statistics.quantiles(other_steps, n=100)[-1],
    }


def _first_batch_trial(bench: Bench, workload: Workload) -> Result:
    os.environ["LOADERD_EMBEDDED_ID"] = f"bench-{os.getpid()}"
    torch.ones(1, device=bench.device).clone()
    times = []
    for _ in range(6):
        started = time.perf_counter()
        with _loader(bench, workload) as loader:
            next(iter(loader))
            bench.settle()
            times.append(time.perf_counter() - started)
        time.sleep(0.2)
    subprocess.run([PROGRAMS / "loaderctl", "stop"], check=True, capture_output=True)
    return {"cold_s": times[0], "warm_s": statistics.median(times[1:])}


def _next_trial(bench: Bench, workload: Workload) -> Result:
    start_daemon(bench.data.folder)
    result = {}
    for name, copy in (("default_s", True), ("lent_s", False)):
        batches, times = _loader(bench, workload, copy=copy).steps(), []
        for _ in range(1000):
            started = time.perf_counter()
            next(batches)
            times.append(time.perf_counter() - started)
            while time.perf_counter() - started < 0.001:  # A step, during which the daemon catches up.
                pass
        result[name] = statistics.median(times)
    return result


def _neighbour_trial(bench: Bench, workload: Workload, newcomer: Workload) -> Result:
    """A stream's longest wait while another process opens a large dataset, which the daemon pins."""
    start_daemon(bench.data.folder)
    spec = json.dumps(newcomer.keywords | {"devices": [bench.device]}, default=str)
    batches, waits = _loader(bench, workload).steps(), []
    next(batches)
    with subprocess.Popen(
        [PROGRAMS / "loaderctl", "bench", spec, "--seconds", "1"], stdout=subprocess.DEVNULL
    ) as other:
        while other.poll() is None:
            time.sleep(0.002)
            started = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - started)
    return {"longest_wait_s": max(waits), "right": other.returncode == 0}


def latency(bench: Bench) -> Rows:
    workload = bench.data.get("small")
    yield "epoch boundary", isolated(partial(_boundary_trial, bench, workload))
    yield "first batch", isolated(partial(_first_batch_trial, bench, workload))
    yield "neighbour", isolated(partial(_neighbour_trial, bench, workload, bench.data.get("large")))
    yield "next()", isolated(partial(_next_trial, bench, bench.data.get("tokens")))


def two_cores(bench: Bench) -> Rows:
    """`small` on the host, with daemon and consumer on the same two cores."""
    bench, workload = replace(bench, device="cpu"), bench.data.get("small")
    yield "loaderd, copy=False", confined(2, lambda: ours(bench, workload, copy=False))
    yield "np.take", confined(2, lambda: measure(bench, workload, partial(peers.take_in_consumer, workload)))


def growth(bench: Bench) -> Rows:
    for name, share in (("a tenth", 0.1), ("all", 1.0)):
        yield name, isolated(partial(ours, bench, bench.data.get("small", share)))
