"""Makes an open last as long as a test likes, by leases on its files."""

import contextlib
import fcntl
import os
import pty
import re
import select
import signal

import pytest
from harness import DEADLINE_S
from writers import write_tar


class SlowOpen(contextlib.ExitStack):
    """`spec` names two tars, which the daemon opens in turn. Give the consumer `terminal` as its stderr."""

    def __init__(self, folder):
        super().__init__()
        self.paths = [write_tar(folder / f"{name}.tar", {"0.cls": b"7"}) for name in "ab"]
        self.spec = {"data": {path.stem: str(path) for path in self.paths}, "batch_size": 1}

    def __enter__(self):
        self.leases = [self.enter_context(path.open("rb")) for path in self.paths]
        for file in self.leases:
            # The usual signal to a lease's holder would end the test.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            except OSError as error:
                self.close()
                pytest.skip(f"this file system gives no leases: {error}")
        self.screen, self.terminal = pty.openpty()
        self.callback(os.close, self.screen)
        self.callback(os.close, self.terminal)
        return self

    def await_text(self, pattern):
        shown = b""
        while not re.search(pattern, shown):
            assert select.select([self.screen], [], [], DEADLINE_S)[0], shown
            shown += os.read(self.screen, 4096)
        assert b"\n" not in shown

    def watch(self):
        """Lets each file go once the terminal shows the stage before it. The line must end up erased."""
        for lease, pattern in zip(
            self.leases, [rb"opening", rb"\d+% .*(indexing|opening files)"], strict=True
        ):
            self.await_text(pattern)
            lease.close()
        self.await_text(rb"\r\x1b\[K$")
