"""The status names a slow Python dataset as its stream's limit."""

import time

import loaderd
import numpy as np
from harness import Ctl, wait_for


class Slow:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.02)  # The work that limits the stream.
        return np.int64(index)


def test_slow_getitem_is_the_limit(daemon, tmp_path):
    ctl = Ctl(tmp_path, daemon)
    with loaderd.Loader(Slow(), batch_size=4, num_workers=1, framework="numpy") as loader:
        steps = loader.steps()

        def limited():
            next(steps)
            return [stream for stream in ctl.streams() if stream.get("limit") == "python"]

        assert "num_workers" in wait_for(limited, "the verdict")[0]["advice"]
