"""URLs on a server that fails, stalls, redirects or refuses, and daemons that are killed meanwhile."""

import contextlib
import json
import os
import random
import signal
import threading

import numpy as np
import pytest
from faulty_store import CUT, DROP, STALL, TRICKLE, UNCONDITIONAL, WHOLE, FaultyStore, Reply, s3_error
from harness import DEADLINE_S, Ctl, load_dump, wait_for
from remote_support import KIB, assert_as_local, assert_dumps_equal, at, index, write_rows, write_shards
from writers import assert_mentions

pytestmark = pytest.mark.usefixtures("store")


@contextlib.contextmanager
def dump_through_kills(folder, store, spec, **config):
    """Runs a dump on embedded daemons, and gives a function that kills the present one, and the process."""
    ctl = Ctl(folder)
    ctl.env |= store.env
    (folder / "loaderd").mkdir()
    (folder / "loaderd/loaderd.json").write_text(json.dumps(config))
    killed = set()

    def running():
        assert process.poll() is None, process.stderr.read()
        with ctl.start("status", "--json") as status:
            daemons = json.loads(status.communicate()[0] or "{}").get("daemons", [])
        return {each["pid"] for each in daemons if any(s.get("batches") for s in each["streams"])} - killed

    def kill():
        [pid] = wait_for(running, "a new daemon's first batch")
        killed.add(pid)
        os.kill(pid, signal.SIGKILL)

    with ctl.start("dump", spec, "--out", "out") as process:
        yield kill
        assert process.wait(DEADLINE_S) == 0, process.stderr.read()


def test_objects_alike_in_name_and_size_stay_apart_through_cuts_and_a_kill(ctl, store):
    spec, _ = write_shards(ctl.folder / "b/a", 1, 300, 20 * KIB)
    write_shards(ctl.folder / "b/b", 1, 300, 20 * KIB, seed=1)
    for name in "ab":
        os.utime(ctl.folder / f"b/{name}/0.tar", (1, 1))
    spec |= {"data": "@/*/0.tar", "shuffle": False}
    index(ctl, spec)
    seen, go_on = set(), threading.Event()

    def fault(request):
        asked = request.path, request.headers.get("range")
        if request.path == "b/b/0.tar":
            go_on.wait(DEADLINE_S)
        return None if asked in seen else seen.add(asked) or CUT

    store.fault = fault
    with dump_through_kills(ctl.folder, store, at("s3://b", spec)) as kill:
        kill()
        go_on.set()
    assert_dumps_equal(load_dump(ctl.folder / "out"), ctl.dump(at("b", spec)))


@pytest.mark.plain
def test_faults_and_twenty_kills_give_no_wrong_byte(ctl, store):
    spec, _ = write_shards(ctl.folder / "b", 6, 400, 15 * KIB)
    index(ctl, spec)
    chance = random.Random(0)
    faults, hurry = [CUT, DROP, STALL, Reply(500), s3_error(503, "SlowDown")], threading.Event()

    def fault(request):
        """Lets each daemon get only a little further, so that the run outlasts the kills."""
        if request.is_data and len(store.requests) > 48:  # So many are for its open.
            hurry.wait(0.1)
        return chance.choice(faults) if chance.random() < 0.05 else None

    store.fault = fault
    spec["batch_size"] = 2
    with dump_through_kills(ctl.folder, store, at("s3://b", spec), cache_bytes="2 MiB") as kill:
        for _ in range(20):
            kill()
            store.requests.clear()
        faults.remove(STALL)  # Each takes half a second, and most of the data is still to come.
        hurry.set()
    assert_dumps_equal(load_dump(ctl.folder / "out"), ctl.dump(at("b", spec)))


@pytest.mark.parametrize("change", ["replaced", "replaced unconditionally", "deleted"])
def test_object_that_changes_fails_its_stream(node, store, change):
    ctl = node(cache_bytes="2 MiB")
    spec = at("s3://b", write_rows(ctl))
    store.fault = lambda request: UNCONDITIONAL if "unconditionally" in change else None
    with ctl.consumer(spec) as consumer:
        ctl.save("new.npy", np.zeros((256, 16 * KIB), "uint8"))
        if change == "deleted":
            (ctl.folder / "b/x.npy").unlink()
        else:
            (ctl.folder / "new.npy").rename(ctl.folder / "b/x.npy")
        assert consumer.wait(DEADLINE_S) == 1
        assert_mentions(consumer.stderr.read(), "s3://b/x.npy", "changed while in use")


@pytest.mark.parametrize("told", ["1-4", "0-2"])
def test_other_bytes_than_were_asked_for_are_fetched_again(ctl, store, told):
    (ctl.folder / "b/x.bin").write_bytes(b"good")
    wrong = iter([Reply(206, b"evil", {"Content-Range": f"bytes {told}/{5 if told == '1-4' else 4}"})])
    store.fault = lambda request: next(wrong, None) if request.is_data else None
    assert_as_local(ctl, {"data": {"path": "@/x.bin", "dtype": "uint8"}, "batch_size": 4})


def test_outage_is_waited_out_while_other_streams_go_on(node, store):
    ctl = node(cache_bytes="2 MiB", workers=1)
    spec, other = at("s3://b", write_rows(ctl)), write_rows(ctl, "y")
    with ctl.consumer(spec) as consumer:
        store.fault = lambda request: Reply(503) if request.path == "b/x.npy" else None
        [stream] = wait_for(lambda: [s for s in ctl.streams() if "trying" in str(s["notes"])], "the note")
        assert_mentions(stream["notes"][0], "s3://b/x.npy", "HTTP 503", "600 s")
        assert (stream["limit"], stream["fields"][0]["read"]) == ("network", "remote")
        assert all(stream["remote"][key] > 0 for key in ("downloaded_bytes", "requests", "retries", "hits"))
        assert_as_local(ctl, other)
        store.fault = lambda request: None
        wait_for(lambda: ctl.streams()[0]["batches"] > stream["batches"] + 10, "the stream to go on")
        assert ctl.json("status")["daemons"][0]["disk_cache"]["download_bytes_per_s"] > 0
        ctl.run("tune", "network_timeout_s=1")
        store.fault = lambda request: DROP
        assert consumer.wait(DEADLINE_S) == 1
        assert_mentions(consumer.stderr.read(), "s3://b/x.npy", "after 1 s", "network_timeout_s")


@pytest.mark.parametrize("cache", ["2 MiB", "256 MiB"])  # With the larger, the read-ahead fills its queue.
def test_stream_closes_during_an_outage(node, store, cache):
    ctl = node(cache_bytes=cache)
    np.lib.format.open_memmap(ctl.folder / "b/x.npy", "w+", "uint8", (2**20, KIB))
    with ctl.consumer({"data": "s3://b/x.npy", "batch_size": 8, "shuffle": True}):
        stalled = []
        store.fault = lambda request: stalled.append(request.headers["range"]) or STALL
        wait_for(lambda: len(stalled) > len(set(stalled)), "a second request")
    wait_for(lambda: not ctl.streams(), "the stream to close")


@pytest.mark.parametrize("first", [STALL, TRICKLE])
def test_straggler_gets_a_second_request(ctl, store, first):
    """The first is still open when the second comes."""
    overlapped = []

    def fault(request):
        asked = [each for each in store.requests if each.is_data]
        if len(asked) == 2 and request is asked[1]:
            overlapped.append(not asked[0].ended and asked[0].headers["range"] == request.headers["range"])
        return first if asked and request is asked[0] else None

    store.fault = fault
    write_rows(ctl)
    assert ctl.json("inspect", "s3://b/x.npy")["samples"] == 256
    assert overlapped == [True]


def test_redirect_carries_no_keys_and_is_followed_once(ctl, store):
    spec = write_rows(ctl)
    ctl.env["AWS_SESSION_TOKEN"] = "made-up-token"
    with FaultyStore(ctl.folder) as other:
        store.fault = lambda request: Reply(307, headers={"Location": f"{other.url}/{request.path}"})
        assert_as_local(ctl, spec)
    assert sum(r.is_data for r in store.requests) * 4 < sum(r.is_data for r in other.requests)
    assert all(r.key_id and "x-amz-security-token" in r.headers for r in store.requests)
    assert not any(r.key_id or "x-amz-security-token" in r.headers for r in other.requests)


def test_redirect_of_a_web_address_is_followed_although_it_names_a_region(ctl, store):
    moved = Reply(307, headers={"Location": "/b/x.npy", "x-amz-bucket-region": "eu-west-3"})
    store.fault = lambda request: moved if request.path == "b/old.npy" else None
    ctl.save("b/x.npy", np.array([7]))
    assert ctl.dump(f"{store.url}/b/old.npy")["data"].tolist() == [7]


def test_consumers_proxy_is_used(ctl, store):
    with FaultyStore(ctl.folder) as proxy:
        ctl.env["http_proxy"] = proxy.url
        assert_as_local(ctl, write_rows(ctl))
    assert not store.requests
    assert {request.headers["host"] for request in proxy.requests} == {store.url.removeprefix("http://")}


def test_region_is_found_unless_another_is_set(ctl, store):
    moved = s3_error(301, "PermanentRedirect", **{"x-amz-bucket-region": "eu-west-3"})
    store.fault = lambda request: None if "/eu-west-3/" in request.headers["authorization"] else moved
    assert_as_local(ctl, write_rows(ctl))
    ctl.env["AWS_REGION"] = "us-west-2"
    assert_mentions(ctl.fails("inspect", "s3://b/x.npy"), "s3://b/x.npy", "AWS_REGION=eu-west-3")


def test_each_bucket_keeps_its_own_region(ctl, store):
    def fault(request):
        region = "eu-west-3" if request.path.startswith("b/") else "us-west-2"
        moved = s3_error(301, "PermanentRedirect", **{"x-amz-bucket-region": region})
        return None if f"/{region}/" in request.headers["authorization"] else moved

    for i in range(20):
        ctl.save(f"{'bc'[i % 2]}/{i // 2}.npy", np.array([i]))
    store.fault = fault
    assert ctl.dump("s3://{b,c}/0.npy::s3://b/{1..9}.npy::s3://c/{1..9}.npy")["data"].size == 20
    assert sum(request.status == 301 for request in store.requests) <= 2 * 2  # A dump opens twice.


@pytest.mark.parametrize(
    ("url", "fault", "words"),
    [
        ("s3://none/x.npy", None, ["no such bucket", "AWS_ENDPOINT_URL"]),
        ("s3://b/y.npy", None, ["no such key", "check"]),
        ("s3://b/*.tar", None, ["matches no object"]),
        ("s3://b", None, ["is a folder", "s3://b/*.npy"]),
        ("s3://*/x.npy", None, ["names no bucket"]),
        ("s3://b/x.npy", s3_error(403, "SignatureDoesNotMatch"), ["does not accept the keys"]),
        ("s3://b/x.npy", s3_error(403, "RequestTimeTooSkewed"), ["clock"]),
        ("s3://b/*.npy", Reply(200, b"<html></html>"), ["not S3's", "AWS_ENDPOINT_URL"]),
        ("@/b/y.npy", None, ["no such file"]),
        ("@/b/x.npy", WHOLE, ["byte ranges", "download"]),
        ("@/b/*.npy", None, ["cannot list", "braces"]),
        ("@/b/x.npy", Reply(302, headers={"Location": "/b/x.npy"}), ["redirects more than"]),
        ("@/b/x.npy", Reply(302, headers={"Location": "file:///x.npy"}), ["not https"]),
        ("@/b/x.npy", DROP, ["cannot be fetched", "the network"]),
    ],
)
def test_bad_input_names_the_url_the_cause_and_the_remedy(ctl, store, url, fault, words):
    write_rows(ctl)
    store.fault = lambda request: fault
    message = ctl.fails("inspect", at(store.url, url))
    assert_mentions(message, at(store.url, url), *words)
    assert "made-up-secret" not in message


def test_secrets_in_a_url_are_not_shown(ctl, daemon, store):
    write_rows(ctl)
    shown = ctl.fails("inspect", f"{store.url}/b/y.npy?signature=hush")
    for url in f"{store.url}/b/x.npy", "s3://b/x.npy":
        for password in "hush", "a/hush":
            shown += ctl.fails("inspect", url.replace("//", f"//me:{password}@"))
    for start in "b/x.npy::", "":
        with ctl.consumer({"data": f"{start}{store.url}/b/x.npy?signature=hush", "batch_size": 2}):
            shown += json.dumps(ctl.streams())
    assert store.requests[-1].query == {"signature": "hush"}
    assert "hush" not in shown + daemon.log()


@pytest.mark.plain
def test_only_urls_need_libcurl(start_daemon, store, tmp_path):
    (tmp_path / "libcurl.so.4").write_text("no library")
    ctl = Ctl(tmp_path, start_daemon(env={"LD_LIBRARY_PATH": str(tmp_path)}))
    ctl.env |= store.env
    write_rows(ctl)
    assert ctl.json("inspect", "b/x.npy")["samples"] == 256
    assert_mentions(ctl.fails("inspect", "s3://b/x.npy"), "s3://b/x.npy", "install libcurl4")
