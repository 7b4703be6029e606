"""The ResNet example learns."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import REAL_GPU
from pictures import photo
from PIL import Image

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet.py"


@pytest.mark.gpu
@pytest.mark.plain
def test_the_loss_falls(ctl):
    if not importlib.util.find_spec("torchvision"):
        pytest.skip("the example needs torchvision")
    for label, name in enumerate(("red", "green", "blue")):
        (ctl.folder / "train" / name).mkdir(parents=True)
        for seed in range(4):
            pixels = np.asarray(photo(seed, 64, 48)) * (np.arange(3) == label)
            Image.fromarray(pixels).save(ctl.folder / "train" / name / f"{seed}.jpg")
    device = "cuda" if REAL_GPU else "cpu"
    options = ["--size=32", "--batch-size=12", "--epochs=6", f"--device={device}"]
    # torch must not meet the simulated driver.
    env = ctl.env if REAL_GPU else ctl.env | {"LD_LIBRARY_PATH": ""}
    command = [sys.executable, EXAMPLE, ctl.folder / "train", *options]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert len(losses) == 6
    assert min(losses[-2:]) < losses[0] / 2
