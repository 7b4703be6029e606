"""The daemon's side of systemd's protocols, with the test as the manager, and the files in config/."""

import contextlib
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import BUILD, DEADLINE_S, Ctl, environment, random_array, wait_for

CONFIG = Path(__file__).parents[2] / "config"
# The shell moves the socket from standard input to descriptor 3, and knows the daemon's process id.
ACTIVATE = ["sh", "-c", 'LISTEN_PID=$$ exec "$0" 3<&0 </dev/null', BUILD / "loaderd"]


class Manager:
    """Holds a listening socket and a socket for notifications, as systemd does."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.socket = str(folder / "socket")
        self.listener = self.bind(self.socket, socket.SOCK_SEQPACKET)
        self.listener.listen()
        self.notices = self.bind(str(folder / "notify"), socket.SOCK_DGRAM)
        self.notices.settimeout(DEADLINE_S)

    def bind(self, path, kind):
        bound = self.stack.enter_context(socket.socket(socket.AF_UNIX, kind))
        bound.bind(path)
        return bound

    def start(self, listener=None, stderr=subprocess.PIPE, **env):
        env = environment(self.folder, LISTEN_FDS="1", NOTIFY_SOCKET=str(self.folder / "notify")) | env
        process = subprocess.Popen(
            ACTIVATE, stdin=listener or self.listener, stderr=stderr, env=env, text=True
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def notice(self):
        return self.notices.recv(256).decode()


@pytest.fixture
def manager():
    with tempfile.TemporaryDirectory(prefix="loaderd-") as folder, contextlib.ExitStack() as stack:
        yield Manager(Path(folder), stack)


def stop(process):
    process.terminate()
    assert process.wait(DEADLINE_S) == 0


def test_passed_socket_outlives_the_daemon_and_its_consumer_goes_on(manager, tmp_path):
    ctl = Ctl(tmp_path, manager)
    ctl.save("x.npy", random_array(0, (40, 8)))
    first = manager.start()
    assert manager.notice() == "READY=1"
    with ctl.consumer({"data": "x.npy", "batch_size": 4}) as consumer:
        stop(first)
        assert manager.notice() == "STOPPING=1"  # No watchdog was asked for, so no beat came before it.
        assert f"listening on {manager.socket}" in first.stderr.read()
        second = manager.start()
        wait_for(
            lambda: [s for s in ctl.streams() if s["pid"] == consumer.pid and s.get("batches")], "batches"
        )
    stop(second)


def test_watchdog_beats_come_from_the_control_loop(manager):
    """A pipe with a silent writer, in place of the configuration, hangs that loop and no other thread."""
    process = manager.start(WATCHDOG_USEC="30000")
    assert [manager.notice() for _ in range(3)] == ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]
    (manager.folder / "loaderd").mkdir()
    path = manager.folder / "loaderd" / "loaderd.json"
    os.mkfifo(path)
    with path.open("r+b", buffering=0) as pipe:
        process.send_signal(signal.SIGHUP)
        pipe.write(b"{")
        wait_for(lambda: not select.select([pipe], [], [], 0)[0], "the daemon to read the first byte")
        manager.notices.settimeout(0.2)
        with pytest.raises(TimeoutError):  # Beats from before the hang may still be queued
            for _ in range(1000):
                manager.notice()
        pipe.write(b"}")
    manager.notices.settimeout(DEADLINE_S)
    assert manager.notice() == "WATCHDOG=1"
    stop(process)


def test_unusable_passed_socket_is_refused_with_the_remedy(manager):
    stream = manager.bind(str(manager.folder / "stream"), socket.SOCK_STREAM)
    stream.listen()
    for process in (manager.start(stream), manager.start(LISTEN_FDS="2")):
        assert process.wait(DEADLINE_S) == 1
        assert "ListenSequentialPacket" in process.stderr.read()


def test_socket_passed_to_another_process_is_not_taken(manager):
    env = environment(manager.folder, LISTEN_FDS="1", LISTEN_PID=str(os.getpid()))
    result = subprocess.run(
        [BUILD / "loaderd"], env=env, capture_output=True, timeout=DEADLINE_S, check=False
    )
    assert result.returncode == 2


def test_embedded_daemon_does_not_speak_for_its_consumers_service(manager, tmp_path):
    ctl = Ctl(tmp_path)
    ctl.env |= {"NOTIFY_SOCKET": str(manager.folder / "notify"), "WATCHDOG_USEC": "1000"}
    ctl.save("x.npy", random_array(0, (4, 8)))
    with ctl.consumer({"data": "x.npy", "batch_size": 4}):
        manager.notices.setblocking(False)
        with pytest.raises(BlockingIOError):
            manager.notice()
    ctl.run("stop")


def test_lines_for_the_journal_carry_their_level(manager):
    log = manager.folder / "journal"
    with log.open("w") as file:
        process = manager.start(stderr=file, JOURNAL_STREAM=f"{log.stat().st_dev}:{log.stat().st_ino}")
    assert manager.notice() == "READY=1"
    stop(process)
    assert log.read_text().startswith("<6>version ")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize("kind", ["user", "system"])
def test_units_pass_systemd_analyze(kind, tmp_path):
    for unit in (CONFIG / "systemd" / kind).iterdir():
        (tmp_path / unit.name).write_text(
            unit.read_text().replace("/usr/bin/loaderd", str(BUILD / "loaderd"))
        )
    units = [str(path).replace("@.", "@someone.") for path in tmp_path.iterdir()]
    command = ["systemd-analyze", f"--{kind}", "--man=no", "verify", *units]
    result = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "loaderd" not in result.stdout + result.stderr


def test_manual_pages_name_every_command_option_and_setting(ctl):
    def page(name):
        return (CONFIG / "man" / f"{name}.1").read_text().replace("\\-", "-")

    for command in re.findall(r"^  ([a-z]+) ", ctl.run("--help").stdout, re.MULTILINE):
        assert re.search(rf"^\.TP\n\.BR? {command}\b", page("loaderctl"), re.MULTILINE)
        for option in re.findall(r"^  (--\S+)", ctl.run(command, "--help").stdout, re.MULTILINE):
            assert option in page("loaderctl")
    keys = re.findall(r'"(\w+)"', ctl.fails("tune", "x=1"))[1:]
    assert keys == re.findall(r'"(\w+)"', (CONFIG / "loaderd.json").read_text())
    for key in keys:
        assert f".B {key}\n" in page("loaderd")
        assert f"{key}=" in (CONFIG / "completion" / "loaderctl").read_text()


def complete(ctl, line):
    words = re.findall(r"=|[^ =]+", line) + ([""] if line.endswith(" ") else [])
    script = (
        'source "$1"; COMP_LINE=$2; shift 2; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1));'
        '_loaderd_complete "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"'
    )
    env = ctl.env | {"PATH": f"{BUILD}:{ctl.env['PATH']}"}
    command = ["bash", "-c", script, "bash", CONFIG / "completion" / "loaderctl", line, *words]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.split()


def test_completion_offers_commands_options_streams_and_settings(ctl):
    assert complete(ctl, "loaderctl d") == ["dump", "doctor"]
    assert complete(ctl, "loaderctl --socket s status --p") == ["--prometheus"]
    assert complete(ctl, "loaderd --c") == ["--config"]
    assert complete(ctl, "loaderctl check ") == []
    assert complete(ctl, "loaderctl tune workers=2 p") == ["pin_budget_bytes="]
    assert complete(ctl, "loaderctl tune 1 p") == ["priority=", "prefetch="]
    ctl.save("x.npy", random_array(0, (4, 8)))
    with ctl.consumer({"data": "x.npy", "batch_size": 4}):
        assert complete(ctl, "loaderctl stop ") == [str(ctl.streams()[0]["id"])]
