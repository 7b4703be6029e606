"""Measures loaderd beside its peers in one run. docs/performance.md describes the method."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import behaviour
import drop_in
import mixes
import packing
import photographs
import report
import shards
import short_steps
import tables
import throughput
import torch
from measure import Bench
from trials import Result, isolated
from workloads import Catalogue

SECTIONS: dict[str, Callable[[Bench], throughput.Rows]] = {
    "ceiling": throughput.ceiling,
    **{name: partial(throughput.reference, name) for name in report.REFERENCE},
    "small-4-cores": partial(throughput.small_on, 4),
    "photographs": photographs.section,
    "python-large": partial(throughput.python_dataset, "large"),
    "python-jpeg": partial(throughput.python_dataset, "jpeg"),
    **{f"drop-in-{name}": partial(drop_in.section, name) for name in drop_in.PROGRAMS},
    "table": partial(throughput.table, None),
    "table-4-cores": partial(throughput.table, 4),
    "shards": shards.section,
    "mix-resume": mixes.section,
    "packing": packing.section,
    "parquet-tokens": tables.parquet_tokens,
    "saved-dataset": tables.saved_dataset,
    "parquet-jpegs": tables.parquet_jpegs,
    "training": behaviour.training,
    "short-steps": short_steps.section,
    "sharing": behaviour.sharing,
    "routes": behaviour.routes,
    "latency": behaviour.latency,
    "two-cores": behaviour.two_cores,
    "growth": behaviour.growth,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"which to run, of {', '.join(SECTIONS)} (all)")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the JSON, tables and chart")
    parser.add_argument("--data", type=Path, help="a folder in which to keep the datasets (a temporary one)")
    parser.add_argument("--scale", type=float, help="of the datasets, 21 GB at 1 (1 with a GPU, else 0.1)")
    parser.add_argument(
        "--window", type=float, default=0.4, help="seconds that each measurement lasts at least"
    )
    parser.add_argument("--windows", type=int, default=5, help="measurements of each trial")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section is called {unknown.pop()}; choose from {', '.join(SECTIONS)}")
    return arguments


def describe_machine() -> Result:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"gpu": gpu, "cores": len(os.sched_getaffinity(0)), "torch": str(torch.__version__)}


def main() -> int:
    arguments = parse_arguments()
    os.environ.pop("LOADERD_SOCKET", None)
    machine = isolated(describe_machine)
    machine["scale"] = arguments.scale or (1.0 if machine["gpu"] else 0.1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    results: report.Results = {}
    failed = False
    with tempfile.TemporaryDirectory() as temporary:
        data = Catalogue((arguments.data or Path(temporary)).resolve(), machine["scale"])
        data.folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(data, "cuda" if machine["gpu"] else "cpu", arguments.window, arguments.windows)
        started = time.monotonic()
        for section in arguments.sections or SECTIONS:
            for name, result in SECTIONS[section](bench):
                results.setdefault(section, {})[name] = result
                failed |= "error" in result or not result.get("right", True)
                print(
                    f"{time.monotonic() - started:4.0f} s  {section}: {name}",
                    result.get("error", ""),
                    file=sys.stderr,
                )
                (arguments.out / "bench.json").write_text(
                    json.dumps({"machine": machine, "results": results}, indent=1)
                )

    tables = report.tables(results)
    (arguments.out / "bench.md").write_text(tables)
    title = f"Shuffled batches delivered to PyTorch: {machine['gpu'] or 'no GPU'}, {machine['cores']} cores"
    report.chart(results, title, arguments.out / "bench.png")
    print(tables)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
