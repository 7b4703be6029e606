"""The daemon that starts by itself, and commands that name no socket."""

import contextlib
import json
import os
import select
import shutil

import numpy as np
import pytest
from harness import BUILD, DEADLINE_S, Ctl, assert_same, wait_for


@pytest.fixture
def ctl(tmp_path):
    embedded = Ctl(tmp_path)
    embedded.save("x.npy", np.arange(64))
    return embedded


def test_status_and_stop_start_no_daemon(ctl):
    assert "No daemon" in ctl.run("status").stdout
    assert "no daemon" in ctl.fails("stop")
    assert ctl.json("status") == {"daemons": []}


def test_racing_ranks_share_one_daemon_which_then_leaves(ctl):
    spec = {"data": "x.npy", "batch_size": 2, "world": 8}
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(ctl.start("bench", "-", "--seconds", 3600)) for _ in range(8)]
        for rank, process in enumerate(ranks):
            process.stdin.write(json.dumps(spec | {"rank": rank}))
        for process in ranks:
            process.stdin.close()  # The starting gun.

        def all_running():
            assert [process.poll() for process in ranks] == [None] * 8
            return sorted(each["rank"] for each in ctl.streams() if each.get("batches")) == list(range(8))

        wait_for(all_running, "eight streams")
        (daemon,) = ctl.json("status")["daemons"]
        assert daemon["embedded"]
        exited = os.pidfd_open(daemon["pid"])
    try:
        assert select.select([exited], [], [], DEADLINE_S)[0]
    finally:
        os.close(exited)


def test_stop_finds_the_only_daemon_and_a_new_one_starts_at_once(ctl):
    with ctl.consumer({"data": "x.npy", "batch_size": 2}) as consumer:
        ctl.run("stop", "consumer")
        assert consumer.wait(DEADLINE_S) == 1
    ctl.run("inspect", "x.npy")
    ctl.run("stop")
    assert ctl.json("status") == {"daemons": []}
    assert_same(ctl.dump("x.npy")["data"], np.arange(64))


def test_stop_does_not_choose_between_two_daemons(ctl, tmp_path):
    spec = {"data": "x.npy", "batch_size": 2}
    with ctl.consumer(spec, "one") as one:
        ctl.env["LOADERD_DAEMON"] = shutil.copy(BUILD / "loaderd", tmp_path)  # Counts as another build.
        with ctl.consumer(spec, "other") as other:
            sockets = [daemon["socket"] for daemon in ctl.json("status")["daemons"]]
            message = ctl.fails("stop")
            assert [socket in message for socket in sockets] == [True, True]
            ctl.run("stop", "other")
            assert other.wait(DEADLINE_S) == 1
        assert one.poll() is None
