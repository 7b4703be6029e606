"""The demo checks a user's file on every GPU, and its check can fail."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import BUILD, DEADLINE_S, environment

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


@pytest.mark.gpu
def test_demo_checks_the_users_file_on_the_gpus(tmp_path):
    if re.search(rb"lib[at]san\.so", (BUILD / "driver" / "libcuda.so.1").read_bytes()):
        pytest.skip("the demo counts GPUs from Python, which cannot load a sanitized driver")
    path = tmp_path / "données [1].npy"
    np.save(path, np.asfortranarray(np.arange(101 * 6, dtype=">f4").reshape(101, 2, 3)))
    command = [sys.executable, DEMO, "--loaderctl", BUILD / "loaderctl", path]
    result = subprocess.run(
        command, env=environment(tmp_path), capture_output=True, text=True, timeout=DEADLINE_S
    )
    assert result.returncode == 0, result.stderr
    assert "Streaming to cuda:0" in result.stdout
    assert "each of the 101 samples came once, and all 2,424 bytes match" in result.stdout
    assert "rows/s" in result.stdout


def test_demo_notices_one_wrong_byte(tmp_path):
    check_rows = runpy.run_path(str(DEMO))["check_rows"]
    reference = {"data": np.arange(12, dtype=np.uint8).reshape(3, 4)}
    rows = reference["data"][[2, 0]]
    np.save(tmp_path / "_index.npy", [2, 0])
    np.save(tmp_path / "data.npy", rows)
    assert check_rows(tmp_path, reference).tolist() == [2, 0]
    rows[1, 3] ^= 1
    np.save(tmp_path / "data.npy", rows)
    with pytest.raises(SystemExit, match="differ"):
        check_rows(tmp_path, reference)
