"""The disk cache and the read-ahead: what is fetched, how often, and who may have it."""

import contextlib
import os
import random
import shutil
import threading

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from faulty_store import UNVERSIONED, Reply, s3_error
from harness import DEADLINE_S, assert_same, load_dump, random_array
from remote_support import (
    KIB,
    MIB,
    RAGGED,
    assert_as_local,
    assert_dumps_equal,
    at,
    index,
    npy_bytes,
    write_rows,
    write_shards,
)
from writers import assert_mentions, patch

pytestmark = pytest.mark.usefixtures("store")


def disk_bytes(folder):
    return sum(max(p.stat().st_size, p.stat().st_blocks * 512) for p in folder.iterdir() if not p.suffix)


def dump_ranks(ctls, spec):
    """Runs a rank on each, all at once."""
    with contextlib.ExitStack() as stack:
        arguments = "dump", spec, "--world", len(ctls), "--rank"
        runs = [stack.enter_context(ctl.start(*arguments, r, "--out", r)) for r, ctl in enumerate(ctls)]
        for run in runs:
            assert run.wait(DEADLINE_S) == 0, run.stderr.read()
    return [load_dump(ctl.folder / str(rank)) for rank, ctl in enumerate(ctls)]


@pytest.mark.parametrize("daemons", [1, 2])
def test_four_ranks_share_a_small_cache(node, tmp_path, daemons):
    ctls = [node(cache_bytes="3 MiB", cache_dir=str(tmp_path / "cache")) for _ in range(daemons)]
    names = [f"b/{i}.npy" for i in range(12)] + ["0.npy", "1.npy"]
    rows = np.concatenate(
        [ctls[0].save(name, random_array(i, (64, 16 * KIB))) for i, name in enumerate(names)]
    )
    before = [(tmp_path / name).stat() for name in names[12:]]
    spec = {"data": "s3://b/*.npy::?.npy", "batch_size": 4, "shuffle": True}
    dumps = dump_ranks((ctls * 4)[:4], spec)
    assert sorted(np.concatenate([dump["_index"] for dump in dumps])) == list(range(len(rows)))
    for dump in dumps:
        assert_same(dump["data"], rows[dump["_index"]])
    assert 2 * MIB < disk_bytes(tmp_path / "cache") <= 3 * MIB
    after = [(tmp_path / name).stat() for name in names[12:]]
    assert [each.st_ctime_ns for each in after] == [each.st_ctime_ns for each in before]


def test_unusable_cache_is_refused(node, tmp_path):
    small = node(cache_bytes="100 KiB")
    spec = write_rows(small)
    assert_mentions(small.dump_fails(at("s3://b", spec)), "s3://b/x.npy", "at least 2", "cache_bytes")
    small.run("tune", "cache_bytes=2MiB")
    assert_as_local(small, spec)
    message = node(cache_dir=str(tmp_path / "b/x.npy/cache")).dump_fails(at("s3://b", spec))
    assert_mentions(message, "s3://b/x.npy", "b/x.npy/cache", "Not a directory", "cache_dir")


def test_data_that_fits_is_fetched_once_for_all_ranks_epochs_and_daemons(node, store, tmp_path):
    first, second = (node(cache_bytes="12 MiB", cache_dir=str(tmp_path / "cache")) for _ in range(2))
    spec, size = write_shards(tmp_path / "b", 4, 100, 25 * KIB)
    dump_ranks([first] * 3, at("s3://b", spec))
    assert size <= store.data_bytes() < 1.2 * size
    store.requests.clear()
    assert_as_local(first, spec, "--epochs", 2)
    second.run("tune", "cache_bytes=20MiB")
    assert_as_local(second, spec)
    # With one byte, an open shows that it may read.
    assert {request.headers["range"] for request in store.requests if request.is_data} == {"bytes=0-0"}


@pytest.mark.parametrize("name", ["chunks", "table"])
def test_damaged_cache_only_costs_requests(node, store, tmp_path, name):
    ctl = node(cache_bytes="8 MiB", cache_dir=str(tmp_path / "cache"))
    spec = write_rows(ctl)
    assert_as_local(ctl, spec)
    [path] = (tmp_path / "cache").glob(f"{name}*")
    chance = random.Random(1)
    for _ in range(300):
        patch(path, chance.randrange(16, path.stat().st_size - 8), chance.randbytes(8))
    store.requests.clear()
    assert_as_local(ctl, spec)
    assert store.data_bytes()
    os.truncate(path, 100)
    assert_as_local(ctl, spec)


def test_cache_that_cannot_grow_goes_on_in_what_it_has(node):
    ctl = node(cache_bytes="64 MiB", ulimit="-f 20480")
    assert_as_local(ctl, write_rows(ctl, rows=1500))
    assert ctl.daemon.log().count("cannot grow") == 1


@pytest.mark.plain
def test_eight_nodes_with_blocks_fetch_the_data_about_once(ctl, node, store):
    spec, size = write_shards(ctl.folder / "b", 8, 1000, 63 * KIB)
    spec |= {"shuffle": "blocks", "lanes": 8, "fields": {"bin": {"length": 64}}}
    index(node(cache_bytes="64 MiB"), spec)
    store.requests.clear()
    # In turn, since a crowded server would be sent second requests.
    arguments = at("s3://b", spec), "--world", 8, "--rank"
    dumps = [node(cache_bytes=size // 10).dump(*arguments, rank) for rank in range(8)]
    assert size * 0.95 < sum(request.sent_bytes for request in store.requests) <= size * 1.2
    assert len(store.requests) < size / MIB * 2
    for rank, dump in enumerate(dumps):
        assert_dumps_equal(dump, ctl.dump(at("b", spec), "--world", 8, "--rank", rank))


@pytest.mark.plain
@pytest.mark.parametrize("group_rows", [1000, 3000])
@pytest.mark.parametrize(
    "spec",
    [{"data": {"path": "@/0.parquet", "pack": 1024}}, {"data": "@/0.parquet"} | RAGGED],
    ids=["packed", "ragged"],
)
def test_parquet_fetches_no_other_column(ctl, store, group_rows, spec):
    tokens, text = random_array(0, (6000, 500), "int32"), random_array(1, (6000, 2000))
    table = pa.table({"t": list(tokens), "text": [row.tobytes() for row in text]})
    pa.parquet.write_table(
        table, ctl.folder / "b/0.parquet", group_rows, use_dictionary=False, data_page_size=64 * KIB
    )
    assert_as_local(ctl, spec | {"select": ["t"], "batch_size": 64})
    assert tokens.nbytes < store.data_bytes() < tokens.nbytes + text.nbytes / 2  # An open samples both.


def test_deep_resume_fetches_nothing_that_it_skips(ctl, node, store):
    """It skips 28 MiB. The ring and the cache are small, so that they bound the read-ahead."""
    spec = write_rows(ctl, rows=2000) | {"prefetch": 1}
    ctl.dump(at("b", spec), "--steps", 225, "--save-state", "state")
    assert_as_local(node(cache_bytes="4 MiB"), spec, "--steps", 1, "--state", "state")
    assert store.data_bytes() < 7 * MIB


def test_requests_overlap_in_an_open_and_ahead_of_the_ring(node, store):
    ctl = node(cache_bytes="32 MiB")
    for i in range(8):
        spec = write_rows(ctl, str(i), rows=400)
    heads, rows, met = threading.Barrier(8), threading.Barrier(24), []

    def fault(request):
        barrier = heads if request.headers.get("range", "").startswith("bytes=0-") else rows
        if request.is_data and barrier not in met:
            barrier.wait(DEADLINE_S / 2)
            met.append(barrier)

    store.fault = fault
    ctl.run("inspect", "s3://b/*.npy")
    assert set(met) == {heads}
    assert store.data_bytes() < 8 * 100 * KIB
    spec |= {"data": "@/*.npy", "batch_size": 1, "prefetch": 1}
    store.fault = lambda request: None
    index(node(), spec)
    store.fault = fault
    assert_as_local(ctl, spec, "--steps", 30)
    assert set(met) == {heads, rows}


@pytest.mark.parametrize("fault", [None, UNVERSIONED])
def test_new_version_is_not_served_from_the_cache(ctl, store, fault):
    store.fault = lambda request: fault
    for seed in range(2):
        rows = ctl.save("b/x.npy", random_array(seed, (16, 16 * KIB)))
        assert_same(ctl.dump(f"{store.url}/b/x.npy")["data"], rows)


def test_version_of_this_very_second_is_not_served_from_the_cache(ctl, store):
    """nginx makes its ETag from the size and the second."""
    headers = dict.fromkeys(["Date", "Last-Modified"], "Tue, 01 Jan 2030 00:00:00 GMT") | {"ETag": '"same"'}
    for value in range(2):
        reply = Reply(200, npy_bytes(np.array([value])), headers)
        store.fault = lambda request, reply=reply: reply if request.is_data else None
        assert ctl.dump(f"{store.url}/b/x.npy")["data"].tolist() == [value]


def test_cache_gives_nothing_to_keys_that_may_read_only_another_bucket(ctl, store):
    write_rows(ctl)
    shutil.copytree(ctl.folder / "b", ctl.folder / "open")
    spec = {"data": ["s3://open/x.npy", "s3://b/*.npy"], "batch_size": 8}
    ctl.dump(spec)
    store.fault = lambda request: s3_error(403, "AccessDenied") if request.path == "b/x.npy" else None
    assert_mentions(ctl.dump_fails(spec), "s3://b/x.npy", "denied")


@pytest.mark.parametrize("may_list", [False, True])
def test_cache_gives_nothing_to_other_keys(ctl, store, may_list):
    spec = at("s3://b", write_rows(ctl) | {"data": "@/*.npy"})
    ctl.dump(spec)
    denied = s3_error(403, "AccessDenied")
    store.fault = lambda r: denied if r.key_id == "OTHER" and (r.is_data or not may_list) else None
    with ctl.consumer(spec):
        ctl.env["AWS_ACCESS_KEY_ID"] = "OTHER"
        assert_mentions(ctl.dump_fails(spec), "s3://b/", "denied")
