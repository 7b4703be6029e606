"""Fixtures that all system tests share."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "remote_support")

from faulty_store import FaultyStore  # noqa: E402
from harness import BUILD, Ctl, Daemon, gpu  # noqa: E402
from servers import nginx, seaweedfs  # noqa: E402
from slowfs import CannotMount, SlowFs  # noqa: E402


@pytest.fixture(scope="module")
def daemon():
    """One daemon for a test file. It must outlive every test there, and then exit cleanly."""
    with Daemon() as running:
        yield running


@pytest.fixture
def start_daemon():
    """Starts daemons for this test alone; takes the arguments of `Daemon`."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Daemon(**options))


@pytest.fixture
def ctl(daemon, tmp_path):
    """loaderctl, run in `tmp_path` against `daemon`."""
    yield Ctl(tmp_path, daemon)
    assert daemon.process.poll() is None, daemon.log()


@pytest.fixture
def slowfs(tmp_path):
    """Slow storage: what the test writes in `slowfs.source` is read in `slowfs.path`."""
    storage = SlowFs(tmp_path / "source", tmp_path / "mount")
    try:
        storage.mount()
    except CannotMount as error:
        pytest.skip(f"FUSE cannot be mounted here: {error}")
    yield storage
    storage.unmount()


@pytest.fixture
def store(ctl, tmp_path):
    """A server for `ctl` that misbehaves on request. It serves `tmp_path`, so "b/x" is also s3://b/x."""
    (tmp_path / "b").mkdir()
    with FaultyStore(tmp_path) as running:
        ctl.env |= running.env
        yield running


@pytest.fixture
def node(start_daemon, store, tmp_path):
    """Starts a daemon with these settings and an empty cache, and gives loaderctl on it."""

    def start(ulimit=None, **config):
        daemon = start_daemon(config=config, ulimit=ulimit)
        ctl = Ctl(tmp_path, daemon)
        ctl.env |= store.env
        ctl.daemon = daemon
        return ctl

    return start


@pytest.fixture(scope="session")
def s3():
    """A real S3 server. It takes 16 s to start, so its tests share one file."""
    if not shutil.which("weed"):
        pytest.skip("there is no SeaweedFS: install micromamba, or put weed on the PATH")
    with seaweedfs() as server:
        yield server


@pytest.fixture(scope="session")
def https():
    if not shutil.which("nginx"):
        pytest.skip("there is no nginx: put it on the PATH")
    with nginx() as server:
        yield server


@pytest.fixture(params=["cpu", pytest.param(gpu(1), marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each back end."""
    return request.param


@pytest.fixture(scope="session")
def corpus():
    """The folder of public files that other projects' tools wrote."""
    if not os.environ.get("LOADERD_CORPUS"):
        pytest.skip("LOADERD_CORPUS does not name the folder of public test files")
    return Path(os.environ["LOADERD_CORPUS"]).resolve()


@pytest.fixture
def unsanitized():
    if re.search(rb"__[at]san_init", (BUILD / "loaderd").read_bytes()):
        pytest.skip("a sanitizer has memory, threads and costs of its own")
