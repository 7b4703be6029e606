"""The daemon's side of fed streams, against workers that speak the protocol by hand."""

import contextlib
import errno
import mmap
import os
import random
import socket
import struct
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import DEADLINE_S, assert_same, load_dump, wait_for
from reference_order import epoch_order

HELLO, PING, WORKER, DONE, ERROR, MEMORY, FIELD, TASK = 1, 17, 18, 19, 30, 35, 36, 43
SAMPLES = 600


class Worker(contextlib.AbstractContextManager):
    """Makes the one int64 field of sample i as 3 * i."""

    def __init__(self, daemon, token):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(DEADLINE_S)
        self.socket.connect(daemon.socket)
        self.send(HELLO, struct.pack("4I", 0x4452444C, 1, 1, os.getpid()))
        self.send(WORKER, struct.pack("64s", token.encode()))
        self.refusal = None

    def __exit__(self, *_):
        self.socket.close()

    def send(self, kind, body):
        with contextlib.suppress(ConnectionError):
            self.socket.send(struct.pack("II", kind, len(body)) + body)

    def answer(self, rows, code=0, text=b"\0"):
        self.send(DONE, struct.pack("Ii", rows, -code) + text)

    def make(self):
        """Fills the next task without answering, and gives its rows, or 0 once the daemon has hung up."""
        with contextlib.suppress(ConnectionError):
            while (received := socket.recv_fds(self.socket, 9000, 1))[0]:
                message, descriptors, *_ = received
                kind = struct.unpack_from("I", message)[0]
                if kind == ERROR:
                    self.refusal = -struct.unpack_from("i", message, 8)[0]
                elif kind == MEMORY:
                    self.memory = mmap.mmap(descriptors[0], 0)
                    os.close(descriptors[0])
                elif kind == TASK:
                    words = np.frombuffer(message, np.int64, offset=16)
                    rows = len(words) // 2
                    np.ndarray(rows, np.int64, self.memory, words[-1])[:] = 3 * words[:rows]
                    return rows
        return 0


@contextlib.contextmanager
def fed_dump(ctl, workers=1, **spec):
    """A dump of a stream that has opened, and its token."""
    ctl.save("zeros.npy", np.zeros(SAMPLES, np.int64))
    feed = {"token": uuid.uuid4().hex, "workers": workers}
    with ctl.start(
        "dump", {"data": "zeros.npy", "batch_size": 20, "feed": feed} | spec, "--out", "out"
    ) as dump:
        wait_for(lambda: any(s["pid"] == dump.pid and s["state"] == "running" for s in ctl.streams()), "open")
        yield dump, feed["token"]


@pytest.mark.parametrize("batch_size", [7, 600])
def test_tasks_of_workers_that_hang_up_go_to_others(daemon, ctl, device, batch_size):
    def work(seed):
        rng = random.Random(seed)
        # Two deaths in all, since a third on one sample would rightly fail the stream.
        for tasks in (rng.randint(0, 2) if seed < 2 else -1, -1):
            with Worker(daemon, token) as worker:
                while (rows := worker.make()) and tasks:
                    worker.answer(rows)
                    tasks -= 1

    spec = {"batch_size": batch_size, "shuffle": True, "devices": [device]}
    with fed_dump(ctl, workers=4, **spec) as (dump, token), ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
        assert dump.wait(DEADLINE_S) == 0, dump.stderr.read()
    assert_same(load_dump(ctl.folder / "out")["data"], 3 * epoch_order(SAMPLES, shuffle=True))


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda worker: worker.answer(21), "malformed"),
        (lambda worker: worker.answer(19), "malformed"),
        (lambda worker: worker.answer(20, errno.EBADMSG), "malformed"),
        (lambda worker: worker.answer(0, errno.ECONNRESET), "malformed"),
        (lambda worker: worker.answer(0, errno.EINVAL, b"no end"), "malformed"),
        (lambda worker: worker.answer(0, errno.EINVAL, b"x" * 3000 + b"\0"), "malformed"),
        (lambda worker: worker.send(PING, b""), "malformed"),
        (lambda worker: worker.answer(3, errno.EINVAL, b"%s\x1b\n\xff\0"), "%s\\x1b\\x0a\\xff"),
    ],
)
def test_an_answer_is_checked_and_stays_text(daemon, ctl, answer, words):
    with fed_dump(ctl, subset=[0, 20], prefetch=1) as (dump, token), Worker(daemon, token) as worker:
        while worker.make():
            answer(worker)
        with Worker(daemon, token) as second:  # The failed task may not have been the first.
            while second.make():
                answer(second)
        assert dump.wait(DEADLINE_S) == 1
        assert words in dump.stderr.read()


def test_a_stream_closes_though_its_worker_never_answers(daemon, ctl):
    with fed_dump(ctl) as (dump, token), Worker(daemon, token) as worker:
        with Worker(daemon, "another token") as stranger:
            assert (stranger.make(), stranger.refusal) == (0, errno.ENOENT)
        assert worker.make() == 20
        dump.kill()
        assert worker.make() == 0
        wait_for(lambda: not ctl.streams(), "the stream's end")


@pytest.mark.parametrize("feed", [7, {}, {"token": "x" * 64}, {"token": "x", "workers": 0}, {"tokens": "x"}])
def test_a_bad_feed_is_refused(ctl, feed):
    ctl.save("zeros.npy", np.zeros(4))
    assert "feed" in ctl.dump_fails({"data": "zeros.npy", "batch_size": 2, "feed": feed})
