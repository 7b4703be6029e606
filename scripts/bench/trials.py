"""Runs each trial in a process of its own: alone, or taking turns with those that it is compared to."""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

TRIAL_LIMIT_S = 300
TURN_S = 0.2
Result = dict[str, Any]

_stopped_s = memoryview(bytearray(8)).cast("d")  # In a trial's process, one that the parent writes.


def clock() -> float:
    """Seconds, without those for which this trial was stopped."""
    while True:
        stopped_s, now = _stopped_s[0], time.perf_counter()
        if stopped_s == _stopped_s[0]:
            return now - stopped_s


class _Trial:
    """The parent never starts CUDA, so each child begins clean without importing PyTorch again. Its process
    group holds the workers and the daemon that it starts, and nothing else."""

    def __init__(self, run: Callable[[], Result]) -> None:
        self.result: Result | None = None
        self._stopped_s = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._pipe, theirs = multiprocessing.Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            os.setpgid(0, 0)
            global _stopped_s
            _stopped_s = self._stopped_s
            os.kill(os.getpid(), signal.SIGSTOP)
            try:
                theirs.send(run())
            except BaseException:
                theirs.send({"error": traceback.format_exc()})
            os._exit(0)
        theirs.close()
        os.waitpid(self._pid, os.WUNTRACED)
        self._stopped_at = self._started_at = time.perf_counter()

    def take_turn(self, seconds: float) -> None:
        self._stopped_s[0] += time.perf_counter() - self._stopped_at
        os.killpg(self._pid, signal.SIGCONT)
        answered = self._pipe.poll(seconds)
        self._stopped_at = time.perf_counter()
        if answered:
            try:
                self.result = dict(self._pipe.recv())
            except EOFError:
                self.result = {"error": "the trial's process died"}
        elif self._stopped_at - self._started_at - self._stopped_s[0] >= TRIAL_LIMIT_S:
            self.result = {"error": "the trial did not end"}
        os.killpg(self._pid, signal.SIGSTOP)

    def end(self) -> None:
        os.killpg(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def in_turns(runs: Sequence[Callable[[], Result]]) -> list[Result]:
    """One at a time runs while the others are stopped, so all meet the same swings in the machine's speed.
    They must read the time from `clock`."""
    with contextlib.ExitStack() as stack:
        trials = []
        for run in runs:
            trials.append(_Trial(run))
            stack.callback(trials[-1].end)
        while unfinished := [trial for trial in trials if trial.result is None]:
            for trial in unfinished:
                trial.take_turn(TURN_S if len(unfinished) > 1 else TRIAL_LIMIT_S)
        return [trial.result or {} for trial in trials]


def isolated(run: Callable[[], Result]) -> Result:
    return in_turns([run])[0]


def confined(cores: int | None, run: Callable[[], Result]) -> Result:
    """Alone, with all that it starts on the same few cores; None is all."""

    def on_few() -> Result:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        return run()

    return isolated(on_few)
