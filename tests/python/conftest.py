"""Gives the Python package's tests a daemon of their own, and data."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "system"))
# Threads that spin for each other crawl when other tests have the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# JAX reads these when it starts. It must leave GPU memory for the other frameworks.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

pytest.register_assert_rewrite("harness")

from harness import Daemon  # noqa: E402


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as running:
        yield running


@pytest.fixture(autouse=True)
def own_daemon(daemon, monkeypatch):
    """Also hides whatever launched the tests, which a loader would take for its ranks."""
    monkeypatch.setenv("LOADERD_SOCKET", daemon.socket)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI_", "MV2_")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)


@pytest.fixture
def pictures():
    return np.random.default_rng(1).integers(0, 256, (100, 6, 5, 3), dtype=np.uint8)


@pytest.fixture(scope="session")
def mnist():
    """The paths of MNIST's 10,000 test images and of their labels."""
    if not os.environ.get("LOADERD_CORPUS"):
        pytest.skip("LOADERD_CORPUS does not name the folder of public test files")
    folder = Path(os.environ["LOADERD_CORPUS"]).resolve() / "idx" / "mnist"
    return [str(folder / "t10k-images-idx3-ubyte.gz"), str(folder / "t10k-labels-idx1-ubyte.gz")]
