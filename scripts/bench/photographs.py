"""Decoding beside DALI: alone and feeding trainers, on all cores and on 4, in a first epoch and later."""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import loaderd
import torch
import torchvision
from measure import Batches, Bench, start_daemon
from throughput import Rows, installed
from trials import Result, confined
from workloads import CROP, Pictures

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FEW_CORES = 4
# DALI's hw_decoder_load, and its most threads. With all on the hardware, few threads are faster than many.
DALI_SETTINGS = ((0.65, 256), (0.9, 256), (1.0, 256), (1.0, 4))

Step = Callable[[torch.Tensor, torch.Tensor], None]
Trainers = dict[str, Step]


def _trainer(build: Callable[[], Any]) -> Step:
    model = build().to("cuda", torch.float16, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        loss = torch.nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2)), labels.view(-1).long())
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()

    return step


def _rate(bench: Bench, workload: Pictures, step: Step, batches: Batches) -> Result:
    """It takes less than an epoch, so a first epoch's figure holds no cached image."""
    epoch = workload.samples // workload.batch_size

    def run(seconds: float, most: int) -> tuple[float, Any]:
        started, count = time.perf_counter(), 0
        while count < most and (count < 3 or time.perf_counter() - started < seconds):
            batch = next(batches)
            step(*batch)
            count += 1
        bench.settle()
        return count * workload.batch_size / (time.perf_counter() - started), batch

    step(*next(batches))
    run(2 * bench.window_s, epoch // 5)
    rate, (images, labels) = run(bench.windows * bench.window_s, epoch * 3 // 4)
    pixels = images.cpu().float() * torch.tensor(STD) + torch.tensor(MEAN)
    return {"rows_per_s": rate, "right": workload.is_right((pixels, labels))}


def _loader(bench: Bench, workload: Pictures, **options: Any) -> loaderd.Loader:
    keywords = workload.keywords
    keywords["fields"]["image"]["image"] |= options
    keywords["fields"]["image"] |= {"normalize": {"mean": MEAN, "std": STD}, "cast": "float16"}
    return loaderd.Loader(device=bench.device, **keywords)


def _ours(bench: Bench, workload: Pictures, trainers: Trainers) -> Iterator[tuple[str, str, Result]]:
    decoders = {"loaderd, first epoch": {}, "loaderd, first epoch, auto": {"decoder": "auto"}}
    for (name, options), (trainer, step) in itertools.product(decoders.items(), trainers.items()):
        daemon = start_daemon(bench.data.folder)
        with _loader(bench, workload, **options) as loader:
            yield name, trainer, _rate(bench, workload, step, loader.steps())
        daemon.kill()
        daemon.wait()
    start_daemon(bench.data.folder)
    with _loader(bench, workload) as loader:
        (resident,) = collections.deque(loader, maxlen=1)
        batches = loader.steps()
        for trainer, step in trainers.items():
            yield "loaderd, later epochs", trainer, _rate(bench, workload, step, batches)
            if trainer != "alone":
                yield "resident", trainer, _rate(bench, workload, step, itertools.repeat(resident))


def _dali_batches(workload: Pictures, hardware_share: float, threads: int) -> Batches:
    """As in NVIDIA's ResNet example, with the crop's range of areas that torchvision uses."""
    from nvidia.dali import Pipeline, fn, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    pipeline = Pipeline(workload.batch_size, threads, device_id=0, exec_dynamic=True)
    with pipeline:
        files, labels = fn.readers.file(file_root=str(workload.root), random_shuffle=True)
        images = fn.decoders.image_random_crop(files, device="mixed", hw_decoder_load=hardware_share)
        images = fn.crop_mirror_normalize(
            fn.resize(images, size=(CROP, CROP), interp_type=types.INTERP_TRIANGULAR),
            dtype=types.FLOAT16,
            output_layout="HWC",
            mean=[255 * mean for mean in MEAN],
            std=[255 * std for std in STD],
            mirror=fn.random.coin_flip(),
        )
        pipeline.set_outputs(images, labels.gpu())
    for (batch,) in DALIGenericIterator(pipeline, ["image", "label"]):
        yield [batch["image"], batch["label"]]


def _dali(bench: Bench, workload: Pictures, trainers: Trainers) -> Iterator[tuple[str, str, Result]]:
    tried: dict[str, dict[str, Result]] = {trainer: {} for trainer in trainers}
    for share, threads in sorted({(share, min(most, bench.cores)) for share, most in DALI_SETTINGS}):
        batches = _dali_batches(workload, share, threads)
        for trainer, step in trainers.items():
            tried[trainer][f"{share}, {threads} threads"] = _rate(bench, workload, step, batches)
        del batches
    for trainer, results in tried.items():
        rates = {setting: result["rows_per_s"] for setting, result in results.items()}
        yield "DALI", trainer, results[max(rates, key=rates.__getitem__)] | {"tried": rates}


def _trial(bench: Bench, workload: Pictures, cores: int, loaders: Callable[..., Any]) -> Result:
    torch.set_num_threads(1)
    trainers: Trainers = {"alone": lambda images, labels: None}
    if bench.gpu:
        trainers["ResNet-18"] = _trainer(torchvision.models.resnet18)
        trainers["ResNet-50"] = _trainer(torchvision.models.resnet50)
        images = torch.zeros(workload.batch_size, CROP, CROP, 3, dtype=torch.float16, device="cuda")
        for step in trainers.values():
            step(images, torch.zeros(workload.batch_size, device="cuda"))
    return {
        f"{cores} cores, {name}, {trainer}": result | {"cpus": cores, "loader": name, "trainer": trainer}
        for name, trainer, result in loaders(bench, workload, trainers)
    }


def section(bench: Bench) -> Rows:
    workload = bench.data.get("photographs")
    loaders = [_ours, _dali] if bench.gpu and installed("nvidia.dali") else [_ours]
    counts = sorted({bench.cores, min(FEW_CORES, bench.cores)}, reverse=True)
    for cores, loader in itertools.product(counts, loaders):
        results = confined(cores, partial(_trial, bench, workload, cores, loader))
        yield from [(f"{cores} cores", results)] if "error" in results else results.items()
