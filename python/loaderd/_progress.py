"""Shows on a terminal what a slow open is doing."""

from __future__ import annotations

import os
import sys
import time

_QUIET_S = 1.0
_CLEAR = "\r\x1b[K"


class Progress:
    def __init__(self) -> None:
        self._start_s = time.monotonic()
        self._shown = False

    def __call__(self, what: str, done: int, total: int) -> None:
        if time.monotonic() - self._start_s < _QUIET_S or not (sys.stderr and sys.stderr.isatty()):
            return
        share = f"{100 * done // total}% " if total else ""
        line = "".join(c if c.isprintable() else "?" for c in f"loaderd: {share}{what or 'opening'}")
        try:
            columns = os.get_terminal_size(sys.stderr.fileno()).columns
        except OSError:
            columns = 0
        self._shown = True
        print(_CLEAR + line[: (columns or 80) - 1], end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown:
            print(_CLEAR, end="", file=sys.stderr, flush=True)
