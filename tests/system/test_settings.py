"""The configuration files, their reload on SIGHUP, and loaderctl tune."""

import json
import os
import signal
from pathlib import Path

import pytest
from harness import Ctl, gpu, random_array, wait_for

SPEC = {"data": "x.npy", "batch_size": 4, "prefetch": 5}


def settings(ctl):
    daemon = ctl.json("status")["daemons"][0]
    budgets = {name: budget["limit_bytes"] for name, budget in daemon["budgets"].items()}
    return {"workers": daemon["workers"], "max_streams": daemon["max_streams"]} | budgets


def reload(daemon):
    """Sends SIGHUP, and returns what the daemon logs about it."""
    before = len(daemon.log())
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: daemon.log()[before:].endswith("\n"), "the reload")
    return daemon.log()[before:]


@pytest.fixture
def own(start_daemon, tmp_path):
    """A daemon that the test may change, and loaderctl on it."""
    daemon = start_daemon(config={"workers": 3})
    ctl = Ctl(tmp_path, daemon)
    ctl.save("x.npy", random_array(0, (40, 8)))
    return daemon, ctl


def test_shipped_configuration_changes_no_default(ctl, start_daemon, tmp_path):
    shipped = json.loads((Path(__file__).parents[2] / "config" / "loaderd.json").read_text())
    defaults = settings(ctl)
    assert settings(Ctl(tmp_path, start_daemon(config=shipped))) == defaults
    assert (defaults["max_streams"], defaults["host"]) == (1024, defaults["pin"] // 2)


def test_users_file_is_read_unless_another_is_named(start_daemon, tmp_path):
    folder = tmp_path / ".config" / "loaderd"
    folder.mkdir(parents=True)
    (folder / "loaderd.json").write_text('{"max_streams": 7}')
    for env in ({"XDG_CONFIG_HOME": str(folder.parent)}, {"XDG_CONFIG_HOME": "", "HOME": str(tmp_path)}):
        assert settings(Ctl(tmp_path, start_daemon(env=env)))["max_streams"] == 7
    assert settings(Ctl(tmp_path, start_daemon(env=env, config={})))["max_streams"] == 1024


def test_embedded_daemon_tells_its_consumer_of_a_bad_file(tmp_path):
    (tmp_path / "loaderd").mkdir()
    (tmp_path / "loaderd" / "loaderd.json").write_text('{"wokers": 2}')
    message = Ctl(tmp_path).fails("inspect", "x.npy")
    assert "loaderd/loaderd.json" in message
    assert 'did you mean "workers"' in message


def test_reload_takes_the_file_and_forgets_tuning(own):
    daemon, ctl = own
    before = settings(ctl)
    ctl.run("tune", "max_streams=9")
    (daemon.folder / "config.json").write_text('{"workers": 5, "host_budget_bytes": "1.5 GiB"}')
    with ctl.consumer(SPEC) as consumer:
        assert "reloaded" in reload(daemon)
        assert settings(ctl) == before | {"workers": 5, "host": 3 << 29}
        assert [(stream["id"], stream["pid"]) for stream in ctl.streams()] == [(1, consumer.pid)]


def test_reload_of_a_bad_file_changes_nothing(own):
    daemon, ctl = own
    before = settings(ctl)
    path = daemon.folder / "config.json"
    for spoil in (
        lambda: path.write_text('{"workers": 5, "log_level": "loud"}'),
        lambda: path.write_text('{"workers": 5'),
        path.unlink,
        lambda: os.mkfifo(path),
    ):
        spoil()
        line = reload(daemon)
        assert "nothing has changed" in line
        assert str(path) in line
        assert settings(ctl) == before


def test_tune_changes_only_what_it_names(own):
    daemon, ctl = own
    before = settings(ctl)
    assert ctl.run("tune", "workers=6", "pin_budget_bytes=0").stdout == ""
    ctl.run("tune", "host_budget_bytes=2GiB", "device_budget_bytes=1e9", "log_level=debug")
    assert settings(ctl) == before | {"workers": 6, "pin": 0, "host": 2 << 30}
    with ctl.consumer(SPEC | {"devices": [gpu(0)]}):
        assert ctl.json("status")["daemons"][0]["devices"][0]["limit_bytes"] == 10**9
    assert "debug: stream " in daemon.log()


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("workers=0", "from 1 to 256"),
        ("workers=many", '"many"'),
        ("wokers=2", 'did you mean "workers"'),
        ("priority=2", "belongs to a stream"),
        ("host_budget_bytes=8GB", "GiB"),
        ("host_budget_bytes=0GiB", "above zero"),
        ("pin_budget_bytes=-1GiB", "GiB"),
        ("pin_budget_bytes=GiB", "GiB"),
        ("pin_budget_bytes=99999999TiB", "GiB"),
        ("\udcff\x1b=1", "\\xff\\x1b"),
    ],
)
def test_one_refused_setting_changes_none(ctl, word, cause):
    before = settings(ctl)
    assert cause in ctl.fails("tune", "max_streams=3", word)
    assert settings(ctl) == before


def test_tune_changes_one_running_stream(own):
    _, ctl = own

    def tuned():
        return [(stream["priority"], stream["prefetch"]) for stream in ctl.streams()]

    with ctl.consumer(SPEC, "train"), ctl.consumer(SPEC, "other"):
        ctl.run("tune", "train", "priority=10", "prefetch=1")
        assert tuned() == [(10, 1), (1, 5)]
        batches = ctl.streams()[0]["batches"]
        wait_for(lambda: ctl.streams()[0]["batches"] > batches + 20, "more batches")
        assert "1 to 5" in ctl.fails("tune", "train", "priority=20", "prefetch=6")
        assert "1 to 100" in ctl.fails("tune", "train", "priority=101", "prefetch=2")
        assert "whole daemon" in ctl.fails("tune", "train", "workers=2")
        assert "absent" in ctl.fails("tune", "absent", "priority=2")
        assert tuned() == [(10, 1), (1, 5)]
        ctl.run("tune", "1", "prefetch=5")
        assert tuned() == [(10, 5), (1, 5)]


def test_stream_past_max_streams_is_refused_with_the_numbers(own):
    _, ctl = own
    ctl.run("tune", "max_streams=1")
    with ctl.consumer(SPEC) as consumer:
        assert "1 open stream, and max_streams is 1" in ctl.dump_fails(SPEC)
        ctl.run("tune", "max_streams=2")
        assert len(ctl.dump(SPEC)["data"]) == 40
        assert consumer.poll() is None
