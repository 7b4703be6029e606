"""Streams a dataset through loaderd to this machine's GPUs, checks every byte against NumPy, and times it."""

from __future__ import annotations

import argparse
import ctypes
import gzip
import json
import math
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

SHARD_BYTES = 8 << 20
MAX_SHARD_ROWS = 4096
# An epoch is checked in pieces of about this size, so a large file needs little memory and scratch space.
PIECE_BYTES = 256 << 20
CUDA_ERROR_STUB_LIBRARY = 34
CUDA_ERROR_NO_DEVICE = 100
IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def run(*command: object) -> None:
    """Runs loaderctl. If that fails, it has said why."""
    sys.stdout.flush()
    if subprocess.run([str(word) for word in command], check=False).returncode != 0:
        sys.exit(1)


def find_devices() -> list[str]:
    """Every GPU that the driver shows, or else the host."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        print("No NVIDIA driver is installed: streaming to the host.")
        return ["cpu"]
    count = ctypes.c_int()
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    if count.value == 0:
        expected = status in (0, CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY)
        reason = "shows no GPU" if expected else f"fails with CUDA error {status} (try nvidia-smi)"
        print(f"The NVIDIA driver {reason}: streaming to the host.")
        return ["cpu"]
    devices = [f"cuda:{ordinal}" for ordinal in range(count.value)]
    print(f"Streaming to {', '.join(devices)}.")
    return devices


def write_dataset(folder: Path) -> dict[str, Path]:
    """Random pictures and labels, in the shapes of CIFAR-10."""
    random = np.random.default_rng(0)
    files = {"image": folder / "images.npy", "label": folder / "labels.npy"}
    np.save(files["image"], random.integers(0, 256, (20_000, 32, 32, 3), dtype=np.uint8))
    np.save(files["label"], random.integers(0, 10, 20_000))
    print("Wrote 20,000 random pictures and their labels.")
    return files


def read_reference(path: Path) -> Array:
    """Reads an .npy or IDX file without any of loaderd's code."""
    if path.is_file():
        with path.open("rb") as file:
            magic = file.read(6)
        if magic == b"\x93NUMPY":
            array: Array = np.load(path, mmap_mode="r", allow_pickle=False)
            return array
        if magic.startswith((b"\x1f\x8b", b"\0\0")):
            idx = path.read_bytes() if magic[0] == 0 else gzip.decompress(path.read_bytes())
            if idx.startswith(b"\0\0"):
                shape = struct.unpack_from(f">{idx[3]}I", idx, 4)
                return np.frombuffer(idx, IDX_DTYPES[idx[2]], math.prod(shape), 4 + 4 * idx[3]).reshape(shape)
    sys.exit(f"{path}: the demo can check only one .npy or IDX file; for other data use 'loaderctl bench'")


def check_rows(dump: Path, reference: dict[str, Array]) -> Array:
    """Compares a dump with the reference, and returns its sample indices."""
    indices: Array = np.load(dump / "_index.npy")
    for name, array in reference.items():
        got, expected = np.load(dump / f"{name}.npy"), array[indices]
        if not expected.dtype.isnative:
            expected = expected.byteswap().view(expected.dtype.newbyteorder("="))
        if (got.dtype, got.shape, got.tobytes()) != (expected.dtype, expected.shape, expected.tobytes()):
            sys.exit(f"FAILED: the rows of '{name}' that arrived differ from the file's")
    return indices


def check_epoch(
    loaderctl: str, spec: Path, reference: dict[str, Array], steps: int, piece_steps: int
) -> None:
    """Streams one epoch and reads it back from the devices."""
    dump, state = spec.with_name("dump"), spec.with_name("state.json")
    seen = np.zeros(len(next(iter(reference.values()))), dtype=bool)
    rows = 0
    for step in range(0, steps, piece_steps):
        resume = ["--state", state] if step else []
        run(loaderctl, "dump", spec, "--out", dump, "--steps", piece_steps, "--save-state", state, *resume)
        indices = check_rows(dump, reference)
        seen[indices] = True
        rows += len(indices)
        shutil.rmtree(dump)
    if rows != len(seen) or not seen.all():
        sys.exit(f"FAILED: {rows:,} rows held {seen.sum():,} of the {len(seen):,} samples")
    total_bytes = sum(array.nbytes for array in reference.values())
    print(f"Checked: each of the {rows:,} samples came once, and all {total_bytes:,} bytes match NumPy's.")


def demonstrate(loaderctl: str, files: dict[str, Path], folder: Path) -> None:
    spec: dict[str, Any] = {"data": {name: str(path) for name, path in files.items()}, "batch_size": 1}
    spec_path = folder / "spec.json"
    spec_path.write_text(json.dumps(spec))
    # loaderd reads the files first, because it is the one that explains a bad one.
    run(loaderctl, "inspect", spec_path)

    reference = {name: read_reference(path) for name, path in files.items()}
    samples = len(next(iter(reference.values())))
    if samples == 0:
        sys.exit("The file holds no samples, so there is nothing to stream.")
    row_bytes = max(1, sum(array.nbytes for array in reference.values()) // samples)
    devices = find_devices()
    shard_rows = max(1, min(SHARD_BYTES // row_bytes, MAX_SHARD_ROWS, samples // len(devices)))
    batch_size = shard_rows * len(devices)
    spec_path.write_text(json.dumps(spec | {"batch_size": batch_size, "shuffle": True, "devices": devices}))

    piece_steps = max(1, PIECE_BYTES // (batch_size * row_bytes))
    check_epoch(loaderctl, spec_path, reference, math.ceil(samples / batch_size), piece_steps)
    run(loaderctl, "bench", spec_path, "--seconds", 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="an .npy or IDX file (default: random pictures)")
    parser.add_argument("--loaderctl", default="loaderctl", help="the program to run (default: from PATH)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="loaderd-demo-") as scratch:
        folder = Path(scratch)
        files = {"data": options.data.expanduser().absolute()} if options.data else write_dataset(folder)
        demonstrate(options.loaderctl, files, folder)


if __name__ == "__main__":
    main()
