"""URLs against the same files on disk: formats, patterns, listings and indexes."""

import gzip
import json
import os
import pty
import re
import select
import shutil
import threading

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from faulty_store import Reply
from harness import DEADLINE_S, Ctl, assert_same, load_dump, random_array
from pictures import encode, photo
from remote_support import (
    IMAGE,
    INDEX,
    RAGGED,
    assert_as_local,
    assert_dumps_equal,
    at,
    index,
    npy_bytes,
    write_shards,
)
from writers import assert_mentions, patch, write_llmc, write_megatron, write_safetensors, write_tar

pytestmark = pytest.mark.usefixtures("store")


@pytest.fixture(scope="module")
def every_format(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    chance = np.random.default_rng(0)
    x, tokens = random_array(1, (60, 3000)), random_array(2, (90_000,), "uint16")
    documents = [chance.integers(999, size=chance.integers(1, 900)).tolist() for _ in range(200)]
    table = pa.table({"t": documents, "n": range(200), "s": [chance.bytes(700).hex() for _ in range(200)]})
    (folder / "saved").mkdir()
    for i in range(2):
        np.save(folder / f"a b+é%{i}.npy", x + i)
        members = {f"{k}.npy": npy_bytes(row) for k, row in enumerate(x + i)}
        write_tar(folder / f"{i}.tar", members | {f"{k}.cls": b"%d" % k for k in range(len(x))})
        pa.parquet.write_table(table, folder / f"{i}.parquet", row_group_size=64, data_page_size=4096)
        with pa.ipc.new_stream(folder / f"saved/{i}.arrow", table.schema) as writer:
            writer.write_table(table, 50)
    (folder / "saved/state.json").write_text(
        json.dumps({"_data_files": [{"filename": f"{i}.arrow"} for i in range(2)]})
    )
    (folder / "saved/dataset_info.json").write_text("{}")
    np.save(folder / "fortran.npy", np.asfortranarray(x[:, :40].astype(">i4")))
    np.savez(folder / "x.npz", x=x)
    np.savez_compressed(folder / "packed.npz", x=x)
    header = {"x": {"dtype": "U8", "shape": x.shape, "data_offsets": [0, x.size]}}
    write_safetensors(folder / "x.safetensors", header, x.tobytes())
    (folder / "x-idx2").write_bytes(b"\0\0\x08\x02" + np.array(x.shape, ">u4").tobytes() + x.tobytes())
    tokens.tofile(folder / "raw.bin")
    write_llmc(folder / "llmc.bin", tokens)
    write_megatron(folder / "megatron", [[each] for each in documents])
    pa.feather.write_feather(table, folder / "t.feather", chunksize=64)
    lines = "".join(json.dumps(row) + "\n" for row in table.to_pylist()[:60]).encode()
    (folder / "t.jsonl").write_bytes(lines)
    (folder / "t.jsonl.gz").write_bytes(gzip.compress(lines))
    names = [f"images/{label}/{name}.jpg" for label in ("cat", "dog") for name in ("1", "10", "2", "more/3")]
    for seed, name in enumerate([*names, "images/cat/.hidden.jpg", "images/.cache/1.jpg"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode(photo(seed, 60, 50)))
    (folder / "images.txt").write_text("\n".join(names))
    return folder


FORMATS = {
    "npy": {"data": "@/a b+é%*.npy"},
    "fortran": {"data": "@/fortran.npy"},
    "npz": {"data": "@/x.npz::@/packed.npz"},
    "safetensors": {"data": "@/x.safetensors"},
    "idx": {"data": "@/x-idx2"},
    "raw": {"data": {"path": "@/raw.bin", "dtype": "uint16", "window": 500}},
    "llmc": {"data": {"path": "@/llmc.bin", "window": 513, "overlap": 1}},
    "megatron": {"data": {"t": "@/megatron.idx"}} | RAGGED,
    "megatron prefix": {"data": {"path": "@/megatron", "pack": 512}},
    "tar": {"data": "@/{0..1}.tar", "fields": {"npy": {"as": "array"}}, "shuffle": "blocks"},
    "parquet": {"data": "@/{0,1}.parquet"} | RAGGED,
    "packed parquet": {"data": {"path": "@/0.parquet", "pack": 1024}, "select": ["t"]},
    "feather": {"data": "@/t.feather"} | RAGGED,
    "saved dataset": {"data": "@/saved"} | RAGGED,
    "jsonl": {"data": ["@/t.jsonl", "@/t.jsonl.gz"]} | RAGGED,
    "class folders": {"data": "@/images"} | IMAGE,
    "image glob": {"data": {"image": "@/images/*/*.jpg"}} | IMAGE,
    "image list": {"data": {"image": {"path": "@/images.txt", "list": True}}} | IMAGE,
    "mix": {"data": {"mix": {"a": {"data": {"x": "@/x.npz"}}, "b": {"data": {"x": "@/x-idx2"}}}}},
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_as_on_disk_and_states_carry_over(ctl, store, every_format, name):
    shutil.copytree(every_format, ctl.folder / "b", dirs_exist_ok=True)
    spec = {"batch_size": 2 if "image" in name or "class" in name else 16, "shuffle": True} | FORMATS[name]
    local = ctl.dump(at("b", spec))
    assert_dumps_equal(ctl.dump(at("s3://b", spec)), local)
    if name not in ("npy", "class folders", "image glob"):  # These need a listing.
        assert_dumps_equal(ctl.dump(at(f"{store.url}/b", spec)), local)
    if "image" not in spec.get("fields", ()):
        index(ctl, spec, "b/saved" if name == "saved dataset" else "b")
    for first, second in ("b", "s3://b"), ("s3://b", "b"):
        head = ctl.dump(at(first, spec), "--steps", 1, "--save-state", "state")["_index"]
        rest = ctl.dump(at(second, spec), "--state", "state")["_index"]
        assert_same(np.concatenate([head, rest]), local["_index"])
    assert_dumps_equal(ctl.dump(at("s3://b", spec)), local)


@pytest.mark.parametrize(
    "name", ["npz", "megatron prefix", "tar", "packed parquet", "feather", "jsonl", "class folders"]
)
def test_refusal_at_any_request_is_no_bad_sample_and_leaves_no_trace(ctl, store, every_format, name):
    """Refuses all data from the first request on, then from the second, and so on."""
    spec = {"batch_size": 4, "on_error": "replace"} | FORMATS[name]
    shutil.copytree(every_format, ctl.folder / "local")
    local = ctl.dump(at("local", spec))
    for allowed in 0, 1, 2, 3, 5, 8, 13:
        shutil.copytree(every_format, ctl.folder / f"b/{allowed}", copy_function=os.link)
        remote, left = at(f"s3://b/{allowed}", spec), iter(range(allowed, 0, -1))
        store.fault = lambda r, left=left: Reply(400) if r.is_data and not next(left, 0) else None
        with ctl.start("dump", remote, "--out", "out") as dump:
            message = dump.communicate(timeout=DEADLINE_S)[1]
        if dump.returncode:
            assert_mentions(message, "s3://b/", "HTTP 400")
        else:
            assert allowed
            assert_dumps_equal(load_dump(ctl.folder / "out"), local)
        store.fault = lambda request: None
        assert_dumps_equal(ctl.dump(remote), local)


@pytest.mark.parametrize("pattern", ["x[1].npy", "x?.npy", "x[12].npy", "v[2]/*.npy", "v[23]/*.npy", "*/#*"])
def test_name_that_exists_is_no_pattern(ctl, pattern):
    for i, name in enumerate(["x1", "x[1]", "x?", "xa", "v2/#0", "v[2]/#0", "v[2]/1"]):
        ctl.save(f"b/{name}.npy", np.array([i]))
    assert_as_local(ctl, {"data": f"@/{pattern}", "batch_size": 8})


def test_empty_object_is_one_version_however_it_is_found(ctl):
    (ctl.folder / "b/0.jsonl").touch()
    (ctl.folder / "b/1.jsonl").write_text('{"n": 1}\n')
    parts = {"a": {"data": "@/{0,1}.jsonl"}, "b": {"data": "@/*.jsonl"}}
    assert_as_local(ctl, {"data": {"mix": parts}, "batch_size": 2})


def test_urls_may_differ_only_in_their_queries(ctl, store):
    bodies = {str(i): npy_bytes(np.array([i])) for i in range(2)}
    bad_signature = Reply(403)
    replies = {name: Reply(200, body) for name, body in bodies.items()} | {"2": Reply(404)}
    store.fault = lambda request: replies.get(request.query["id"], bad_signature)
    assert ctl.dump(f"{store.url}/get?id={{0,1}}")["data"].tolist() == [0, 1]
    assert_mentions(ctl.dump_fails(f"{store.url}/get?id=2"), "no such file")


@pytest.mark.plain
def test_listing_of_many_pages_is_whole_or_fails(node, store):
    ctl = node(network_timeout_s=1)
    for i in range(2402):
        (ctl.folder / f"b/part-{i}.bin").write_bytes(i.to_bytes(4, "little"))
    spec = {"data": {"path": "@/part-*.bin", "dtype": "uint32"}, "batch_size": 512}
    empty = b"<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>a"
    empty = Reply(200, empty + b"</NextContinuationToken></ListBucketResult>")
    store.fault = lambda request: empty if request.is_listing and len(request.query) == 3 else None
    assert ctl.dump(at("s3://b", spec))["data"].tolist() == list(range(2402))
    assert sum(request.is_listing for request in store.requests) % 4 == 0
    store.fault = lambda request: Reply(500) if "continuation-token" in request.query else None
    assert_mentions(ctl.fails("inspect", at("s3://b", spec)), "s3://b/part-*.bin", "HTTP 500")
    store.fault = lambda request: empty
    assert_mentions(ctl.fails("inspect", at("s3://b", spec)), "never end")


@pytest.mark.plain
def test_open_shows_its_progress(ctl, store):
    write_shards(ctl.folder / "b", 200, 1, 100)
    terminal, other_end = pty.openpty()
    ctl.env["TERM"], seen, shown = "xterm", threading.Event(), b""

    def fault(request):
        seen.wait(0.3)

    store.fault = fault
    with ctl.start("inspect", "s3://b/*.tar", stderr=other_end) as inspect:
        while not re.search(rb"[1-9]\d?% \[#* +\] opening files", shown):
            assert select.select([terminal], [], [], DEADLINE_S)[0]
            shown += os.read(terminal, 4096)
        seen.set()
        assert inspect.wait(DEADLINE_S) == 0
    os.close(terminal)
    os.close(other_end)


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_index_opens_many_shards_in_a_few_requests(ctl, node, store, scheme):
    spec, _ = write_shards(ctl.folder / "b", 300, 3, 100)
    spec["data"] = "@/{0..299}.tar"
    root = "s3://b" if scheme == "s3" else f"{store.url}/b"
    assert_mentions(ctl.run("index", at(root, spec)).stdout, "900 samples", f"{root}/{INDEX}")
    os.rename(ctl.folder / "loaderd-index", ctl.folder / "b" / INDEX)
    store.requests.clear()
    fresh = node()
    assert fresh.json("inspect", at(root, spec))["samples"] == 900
    assert len(store.requests) <= 5
    assert store.data_bytes() == 0

    write_tar(ctl.folder / "b/7.tar", {f"{i}.bin": b"new" for i in range(4)})
    if scheme == "http":
        assert_mentions(fresh.dump_fails(at(root, spec)), "b/7.tar", "since its index", "loaderctl index")
    else:
        assert_mentions(fresh.run("dump", at(root, spec), "--out", "out").stderr, INDEX, "stale", "7.tar")
        assert_dumps_equal(load_dump(ctl.folder / "out"), ctl.dump(at("b", spec)))


@pytest.mark.parametrize("name", ["list.txt", "m.idx"])
def test_stale_index_does_not_stand_in_for_a_file_that_only_the_open_reads(ctl, store, name):
    write_megatron(ctl.folder / "b/m", [[[1]], [[2, 3]]])
    write_megatron(ctl.folder / "new", [[[1, 2]], [[3]]])
    (ctl.folder / "b/list.txt").write_text("m.idx")
    (ctl.folder / "new.txt").write_text("m.idx\nm.idx")
    spec = {"data": {"t": {"path": f"{store.url}/b/list.txt", "list": True}}, "batch_size": 2} | RAGGED
    ctl.run("index", spec, "--out", f"b/{INDEX}")
    os.rename(ctl.folder / f"new{name[-4:]}", ctl.folder / "b" / name)
    assert_mentions(ctl.dump_fails(spec), name, "since its index")


def test_damaged_index_is_passed_over(ctl):
    spec, _ = write_shards(ctl.folder / "b", 2, 3, 100)
    index(ctl, spec)
    good, local = (ctl.folder / "b" / INDEX).read_bytes(), ctl.dump(at("b", spec))
    for offset in 0, 12, 40, len(good) - 9:
        (ctl.folder / "b" / INDEX).write_bytes(good)
        patch(ctl.folder / "b" / INDEX, offset, b"\xa5")
        assert_mentions(ctl.run("dump", at("s3://b", spec), "--out", "out").stderr, INDEX, "damaged")
        assert_dumps_equal(load_dump(ctl.folder / "out"), local)


def test_content_encoding_is_not_taken_for_the_data(ctl, store):
    reply = Reply(200, gzip.compress(b'{"n": 7}\n'), {"Content-Encoding": "gzip"})
    store.fault = lambda request: reply if request.is_data else None
    raw = {"data": {"path": f"{store.url}/b/x.bin", "dtype": "uint8"}, "batch_size": 8}
    assert_mentions(ctl.dump_fails(raw), "b/x.bin", "Content-Encoding", "download")
    assert ctl.dump(f"{store.url}/b/x.jsonl.gz")["n"].tolist() == [7]


def test_request_of_another_stream_does_not_make_an_image_empty(ctl, daemon, store, every_format):
    """The first stream knows the images' sizes from a listing, so it asks for fewer bytes than the second."""
    shutil.copytree(every_format / "images", ctl.folder / "b", dirs_exist_ok=True)
    first, held, done = Ctl(ctl.folder, daemon), threading.Event(), threading.Event()
    first.env |= store.env | {"AWS_ACCESS_KEY_ID": "FIRST"}

    def fault(request):
        if request.key_id == "FIRST" and request.is_data and request.headers["range"] != "bytes=0-0":
            held.set()
            done.wait(DEADLINE_S)

    store.fault = fault
    spec = {"data": {"image": "@/cat/{10,1}.jpg"}, "batch_size": 2} | IMAGE
    with first.start("dump", spec | {"data": {"image": "s3://b/cat/?.jpg"}}, "--out", "out"):
        assert held.wait(DEADLINE_S)
        ctl.run("bench", at("s3://b", spec), "--seconds", 0.01)
    done.set()


@pytest.mark.plain
@pytest.mark.parametrize("name", ["npz", "tar", "parquet", "jsonl", "image list"])
def test_signed_urls_are_as_others_and_their_queries_show_nowhere(ctl, daemon, store, every_format, name):
    shutil.copytree(every_format, ctl.folder / "b", dirs_exist_ok=True)
    spec = {"batch_size": 2, "shuffle": True} | FORMATS[name]
    signed = at(f"{store.url}/b", json.loads(re.sub(r'(@[^":]*)', r"\1?key=hush.", json.dumps(spec))))
    ctl.dump(at("b", spec), "--steps", 1, "--save-state", "state")
    local = ctl.dump(at("b", spec), "--state", "state")
    listed = ctl.folder / "b/images.txt"
    listed.write_text("".join(f"{line}?key=hush.\n" for line in listed.read_text().split()))
    assert_dumps_equal(ctl.dump(signed, "--state", "state"), local)
    assert all(request.query == {"key": "hush."} for request in store.requests)

    commands = [["inspect", "--json"], ["check"], ["locate", "--step", 0], ["dump", "--out", "out"]]
    shown = ""
    for damage in None, lambda path: path.write_bytes(b"\0" * 600), os.unlink:
        for path in (ctl.folder / "b").rglob("*.*") if damage else ():
            if path != listed and path.is_file():
                damage(path)
        for command, *more in commands:
            with ctl.start(command, signed, *more) as process:
                shown += "".join(process.communicate(timeout=DEADLINE_S))
    shown += ctl.fails("inspect", f"{store.url}/b/a b{{0..9999999}}.tar?key=hush")
    assert store.url in shown
    assert "hush" not in shown + daemon.log()
