"""The units in config/ under a real systemd, booted in namespaces of its own."""

import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
from harness import BUILD, DEADLINE_S, assert_same, load_dump, random_array, wait_for

HERE = Path(__file__).parent
UNITS = HERE.parents[1] / "config" / "systemd"
USER = "nobody"
ENVIRONMENT = {
    "HOME": "/run/test/home",
    "XDG_RUNTIME_DIR": "/run/test/runtime",
    "LD_LIBRARY_PATH": "/run/test/bin",
    "LOADERD_SIM_GPUS": "1",
}
SETTINGS = "".join(f"Environment={key}={value}\n" for key, value in ENVIRONMENT.items())
USER_MANAGER = f"""[Service]
Type=notify
User={USER}
Delegate=yes
ExecStart=/lib/systemd/systemd --user --unit=test.target
Environment=SYSTEMD_UNIT_PATH=/run/test/user-units
{SETTINGS}"""

pytestmark = pytest.mark.skipif(
    os.environ.get("LOADERD_TEST_SYSTEMD") != "1",
    reason="makes a cgroup and namespaces, so it needs root and LOADERD_TEST_SYSTEMD=1",
)


def units_write(folder, kind, others):
    folder.mkdir()
    for unit in (UNITS / kind).iterdir():
        text = unit.read_text().replace("/usr/bin/loaderd", "/run/test/bin/loaderd")
        if unit.suffix == ".service":
            text += SETTINGS + "WatchdogSec=3\n"
        (folder / unit.name).write_text(text)
    for name in ("sysinit", "basic", "sockets", "shutdown", "test"):
        (folder / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    for name, text in others.items():
        (folder / name).write_text(text)


def machine_write(folder):
    folder.chmod(0o755)
    (folder / "bin").mkdir()
    for name in ("loaderd", "loaderctl", "driver/libcuda.so.1"):
        shutil.copy(BUILD / name, folder / "bin")
    for name in ("home", "runtime"):
        (folder / name).mkdir(0o700)
        shutil.chown(folder / name, USER)
    journal = ("systemd-journald.service", "systemd-journald.socket")
    others = {name: Path("/lib/systemd/system", name).read_text() for name in journal}
    units_write(folder / "units", "system", others | {"manager.service": USER_MANAGER})
    units_write(folder / "user-units", "user", {})


class Machine:
    def __init__(self, folder, pid):
        self.folder = folder
        self.pid = pid

    def run(self, *command, user=USER, check=True):
        env = [f"{key}={value}" for key, value in ENVIRONMENT.items()]
        enter = ["nsenter", "--target", str(self.pid), "--all", "--wdns=/run/test/home"]
        become = ["setpriv", "--reuid", user, "--regid", "65534", "--clear-groups"]
        line = [*enter, *become, "env", "-i", "PATH=/run/test/bin:/usr/bin:/bin", *env, *map(str, command)]
        result = subprocess.run(line, capture_output=True, text=True, timeout=DEADLINE_S, check=False)
        assert not check or result.returncode == 0, result.stdout + result.stderr + self.journal()
        return result.stdout

    def journal(self, *options):
        return self.run("journalctl", "--output=cat", *options, user="root", check=False)


@pytest.fixture(scope="module")
def machine():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    top = next(mount[1] for mount in mounts if mount[2] == "cgroup2")
    own = Path("/proc/self/cgroup").read_text().split("0::")[1].strip()
    cgroup = Path(tempfile.mkdtemp(prefix="loaderd-test-", dir=top + own))
    cgroup.chmod(0o755)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        machine_write(folder)
        process = subprocess.Popen(["sh", HERE / "systemd_namespace.sh", cgroup, folder])
        try:
            first = cgroup / "init.scope" / "cgroup.procs"
            wait_for(lambda: first.exists() or process.poll() is not None, "systemd")
            child = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            running = Machine(folder, int(child))
            state = ("systemctl", "is-active", "test.target")
            wait_for(lambda: running.run(*state, user="root", check=False) == "active\n", "the boot")
            running.run("systemctl", "start", "systemd-journald", "manager", user="root")
            yield running
        finally:
            process.kill()
            process.wait()
            wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "the namespace's end")
            for below, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(below)


class Service:
    def __init__(self, machine, kind):
        self.machine = machine
        self.options = ["--user"] if kind == "user" else []
        self.user = USER if kind == "user" else "root"
        self.name = "loaderd" if kind == "user" else f"loaderd@{USER}"
        self.socket = "/run/test/runtime/loaderd.sock" if kind == "user" else f"/run/loaderd/{USER}.sock"

    def systemctl(self, *words, unit="service"):
        return self.machine.run("systemctl", *self.options, *words, f"{self.name}.{unit}", user=self.user)

    def show(self, key):
        return self.systemctl("show", "--value", "--property", key).strip()

    def status(self):
        return json.loads(self.machine.run("loaderctl", "status", "--json"))["daemons"][0]


@pytest.fixture(params=["user", "system"])
def service(machine, request):
    started = Service(machine, request.param)
    started.systemctl("start", unit="socket")
    yield started
    started.systemctl("stop", unit="socket")
    started.systemctl("stop")
    assert started.show("Result") == "success", machine.journal()
    machine.run("rm", "-f", started.socket, user="root")


def test_first_consumer_starts_the_service_and_gets_its_rows(machine, service):
    rows = random_array(1, (100, 64))
    np.save(machine.folder / "home" / "x.npy", rows)
    assert service.show("ActiveState") == "inactive"
    machine.run("loaderctl", "dump", "x.npy", "--device", "cuda:0", "--out", "out")
    assert_same(load_dump(machine.folder / "home" / "out")["data"], rows)
    status = service.status()
    assert (status["socket"], status["pid"]) == (service.socket, int(service.show("MainPID")))
    assert status["devices"][0]["copied_bytes"] >= rows.nbytes
    assert "Seccomp:\t2" in machine.run("cat", f"/proc/{status['pid']}/status")
    report = machine.run("loaderctl", "doctor")  # Its file lies in /tmp.
    assert f"{service.socket} answers" in report
    assert report.count("every byte right") == 2


def test_service_can_write_the_cache_folder(machine, service):
    home = machine.folder / "home"
    shutil.rmtree(home / ".cache", ignore_errors=True)
    with tarfile.open(home / "x.tar", "w") as tar:
        for number in range(20):
            tar.addfile(tarfile.TarInfo(f"{number}.txt"))
    assert machine.run("loaderctl", "check", "x.tar") == "20 samples, none bad\n"
    assert any(path.is_file() for path in (home / ".cache" / "loaderd").rglob("*"))


def test_only_its_user_and_root_reach_the_service(machine, service):
    ask = ("loaderctl", "status", "--socket", service.socket)
    assert "no streams" in machine.run(*ask, user="root")
    assert machine.run(*ask, user="12345", check=False) == ""
    assert machine.run("stat", "--format=%a %U", service.socket) == f"600 {USER}\n"


def test_reload_takes_a_good_file_and_logs_a_bad_one_as_an_error(machine, service):
    config = machine.folder / "home" / ".config" / "loaderd" / "loaderd.json"
    config.parent.mkdir(parents=True, exist_ok=True)
    pid = service.status()["pid"]
    config.write_text('{"workers": 5}')
    service.systemctl("reload")
    wait_for(lambda: service.status()["workers"] == 5, "the reload")
    config.write_text('{"workers": 0}')
    service.systemctl("reload")
    wait_for(lambda: "nothing has changed" in machine.journal("--priority=err", f"_PID={pid}"), "the error")
    config.unlink()
    assert "reloaded the configuration" not in machine.journal("--priority=err")
    assert (service.status()["workers"], service.status()["pid"]) == (5, pid)


def test_killed_service_comes_back_ten_times(machine, service):
    pids = set()
    for _ in range(10):
        pid = service.status()["pid"]
        pids.add(pid)
        machine.run("kill", "-KILL", pid)
    assert len(pids | {service.status()["pid"]}) == 11


def test_watchdog_replaces_a_daemon_whose_loop_stands_still(machine, service):
    pid = service.status()["pid"]
    machine.run("kill", "-STOP", pid)
    wait_for(lambda: service.show("MainPID") not in ("0", str(pid)), "the restart")
    wait_for(lambda: f"{service.name}.service: Watchdog timeout" in machine.journal(), "the reason")
    assert service.status()["pid"] != pid
