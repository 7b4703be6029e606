#!/usr/bin/env python3
"""Measures a shuffled epoch from a cold page cache beside fio on the same file, and prints JSON."""

import argparse
import contextlib
import ctypes
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

MIB = 1 << 20
BATCH_BYTES = 16 * MIB
NPY_HEADER_BYTES = 128
TARGET_SHARE = 0.8
TARGET_AMPLIFICATION = 1.2


def npy_resize(path: Path, samples: int, sample_bytes: int) -> None:
    """Sets the shape. Samples beyond those written are a hole, which takes no room on the disk."""
    text = f"{{'descr': '|u1', 'fortran_order': False, 'shape': ({samples}, {sample_bytes}), }}"
    with path.open("r+b") as file:
        file.write(b"\x93NUMPY\x01\x00\x76\x00" + f"{text:<117}\n".encode())
        file.truncate(NPY_HEADER_BYTES + samples * sample_bytes)


def write_random(path: Path, size: int) -> None:
    with path.open("wb") as file:
        for _ in range(size // MIB + 1):
            file.write(os.urandom(MIB))


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fio_rate(path: Path, size: int, sample_bytes: int, huge_pages: bool) -> float:
    """Random direct reads of every block once, 64 at a time. Some disks fill huge pages much faster."""
    evict(path)
    command = ["fio", "--name=cold", f"--filename={path.name}", f"--size={size}", f"--bs={sample_bytes}"]
    command += ["--readonly", "--rw=randread", "--direct=1", "--ioengine=libaio", "--iodepth=64"]
    environment = os.environ | {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb={int(huge_pages)}"}
    report = subprocess.check_output([*command, "--output-format=json"], cwd=path.parent, env=environment)
    return float(json.loads(report)["jobs"][0]["read"]["bw_bytes"])


def median_share(rates: list[float], ceilings: list[float]) -> float:
    return round(statistics.median(rate / top for rate, top in zip(rates, ceilings, strict=True)), 3)


@contextlib.contextmanager
def daemon(build: Path) -> Iterator[int]:
    """Starts a daemon of our own, makes it this process's, and gives its process id."""
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "socket")
        os.environ["LOADERD_SOCKET"] = str(socket)
        process = subprocess.Popen([build / "loaderd", "--socket", socket])
        try:
            status = [str(build / "loaderctl"), "status"]
            while subprocess.run(status, capture_output=True, check=False).returncode:
                if process.poll() is not None:
                    sys.exit("cold.py: the daemon did not start")
                time.sleep(0.01)
            yield process.pid
        finally:
            process.terminate()
            process.wait()


def disk_bytes(pid: int) -> int:
    counters = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(counters["read_bytes"])


def epoch_seconds(build: Path, spec: dict[str, object], steps: int) -> float:
    """From before the open until the last batch, so that no read goes untimed."""
    library = ctypes.CDLL(str(build / "libloaderd.so.0"))
    library.loaderd_error.restype = ctypes.c_char_p
    stream, batch = ctypes.c_void_p(), ctypes.c_void_p()

    def check(code: int) -> None:
        if code < 0:
            sys.exit(f"cold.py: {library.loaderd_error().decode()}")

    start = time.perf_counter()
    check(library.loaderd_open(json.dumps(spec).encode(), None, ctypes.byref(stream)))
    for _ in range(steps):
        check(library.loaderd_acquire(stream, -1, ctypes.byref(batch)))
        check(library.loaderd_release(batch, None))
    seconds = time.perf_counter() - start
    library.loaderd_close(stream)
    return seconds


def measure(args: argparse.Namespace, path: Path, samples: int) -> dict[str, object]:
    """Alternates fio and the daemon, since a disk's speed drifts, and reports medians."""
    sample_bytes = args.sample_kib * 1024
    size, batch_size = samples * sample_bytes, max(BATCH_BYTES // sample_bytes, 1)
    spec: dict[str, object] = {"data": str(path), "batch_size": batch_size, "shuffle": True}
    spec |= {"devices": [args.device], "subset": [0, samples]}
    ceilings, huge_ceilings, rates, amplifications = [], [], [], []
    for _ in range(args.rounds):
        ceilings.append(fio_rate(path, size, sample_bytes, huge_pages=False))
        huge_ceilings.append(fio_rate(path, size, sample_bytes, huge_pages=True))
        with daemon(args.build) as pid:
            before = disk_bytes(pid)
            rates.append(size / epoch_seconds(args.build, spec, -(-samples // batch_size)))
            amplifications.append((disk_bytes(pid) - before) / size)
    if min(amplifications) < 0.9:
        sys.exit(f"cold.py: {path.parent} keeps files in memory; pass --folder on a local disk")
    share = median_share(rates, ceilings)
    return {
        "bytes_per_s": round(statistics.median(rates)),
        "fio_bytes_per_s": round(statistics.median(ceilings)),
        "fio_share": share,
        "fio_huge_pages_bytes_per_s": round(statistics.median(huge_ceilings)),
        "fio_huge_pages_share": median_share(rates, huge_ceilings),
        "read_amplification": round(max(amplifications), 3),
        "meets_target": share >= TARGET_SHARE and max(amplifications) <= TARGET_AMPLIFICATION,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--build", type=lambda text: Path(text).resolve(), default="build", help="the programs"
    )
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--gib", type=float, default=4, help="how much data to write and read")
    parser.add_argument("--sample-kib", type=int, default=128, help="a sample's size")
    parser.add_argument("--device", default="cpu", help="where batches go")
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each case")
    args = parser.parse_args()
    if not shutil.which("fio"):
        parser.error("fio is not installed")
    if not 0 < args.sample_kib * 1024 <= args.gib * 1024 * MIB or args.rounds < 1:
        parser.error("--gib must hold a sample, and --sample-kib and --rounds must be positive")

    sample_bytes = args.sample_kib * 1024
    samples = int(args.gib * 1024 * MIB) // sample_bytes
    memory_samples = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // sample_bytes
    report: dict[str, object] = {"samples": samples, "sample_bytes": sample_bytes}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path = Path(folder, "cold.npy").resolve()
        write_random(path, samples * sample_bytes)
        for case, count in ("fits_in_memory", samples), ("larger_than_memory", samples + memory_samples):
            npy_resize(path, count, sample_bytes)
            report[case] = measure(args, path, samples)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
