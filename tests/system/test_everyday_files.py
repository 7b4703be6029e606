"""Files as the usual tools write them, strays and all, and the usual mistakes in naming them."""

import gzip
import json
import os
import subprocess

import numpy as np
import pytest
from harness import DEADLINE_S, assert_same
from slow_open import SlowOpen
from writers import as_bytes, assert_mentions, unpadded, write_files, write_tar


def run_tar(ctl, *arguments):
    subprocess.run(["tar", "--sort=name", "-cf", "a.tar", *arguments], cwd=ctl.folder, check=True)


@pytest.mark.parametrize("kind", ["gnu", "oldgnu", "posix", "ustar", "v7"])
def test_gnu_tar_of_a_folder(ctl, kind):
    names = [
        "1.txt",
        "set.v1/1.txt",
        "set.v1/deep/" + "2" * (80 if kind in ("v7", "ustar") else 200) + ".txt",
    ]
    write_files(ctl.folder / "d", [*names, "LICENSE", ".git/0.txt", "set.v1/._1.txt"])
    run_tar(ctl, f"--format={kind}", "-C", "d", ".")
    assert unpadded(ctl.dump(as_bytes("a.tar", "txt")), "txt") == [name.encode() for name in names]


def test_links_in_a_tar_are_explained(ctl):
    write_files(ctl.folder / "d", ["0.a", "0.b", "1.a"])
    os.link(ctl.folder / "d/0.b", ctl.folder / "d/1.b")
    spec = as_bytes("a.tar", "a", "b")
    run_tar(ctl, "d")
    assert_mentions(ctl.dump_fails(spec), "key d/1", "not a link")
    run_tar(ctl, "--hard-dereference", "d")
    assert unpadded(ctl.dump(spec), "b") == [b"0.b", b"0.b"]


@pytest.mark.plain
def test_shards_of_webdatasets_writer(ctl):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter(str(ctl.folder / "%06d.tar"), maxcount=3) as writer:
        for i in range(7):
            writer.write({"__key__": f"{'é' * 60}/{i}", "cls": i, "txt": f"é{i}", "json": {"a": i}})
    dump = ctl.dump(as_bytes("{000000..000002}.tar", "txt", select=["cls", "txt", "txt_length"]))
    assert dump["cls"].tolist() == list(range(7))
    assert unpadded(dump, "txt") == [f"é{i}".encode() for i in range(7)]


def test_an_empty_shard_in_a_source_with_options(ctl):
    write_tar(ctl.folder / "0.tar", {})
    write_tar(ctl.folder / "1.tar", {"0.cls": b"4"})
    assert ctl.dump({"data": {"path": "*.tar"}, "batch_size": 1})["cls"].tolist() == [4]
    assert ctl.json("inspect", {"data": {"path": "0.tar", "dtype": "uint8"}})["samples"] == 10240


def test_tars_in_a_mix_need_only_the_selected_members(ctl):
    write_tar(ctl.folder / "a0.tar", {"0.cls": b"1"})
    write_tar(ctl.folder / "a1.tar", {"0.cls": b"2"})
    write_tar(ctl.folder / "b.tar", {"0.json": b"{}", "0.cls": b"3"})
    write_tar(ctl.folder / "c.tar", {"0.cls": b"4", "0.txt": b"hi"})
    mix = {"mix": [{"data": "a?.tar", "weight": 2}, {"data": "b.tar"}, {"data": "c.tar"}]}
    assert ctl.dump(as_bytes(mix, select=["cls"]))["cls"].tolist() == [1, 2, 3, 4]
    spec = as_bytes(mix, "txt", select=["cls", "txt", "txt_length"])
    assert_mentions(ctl.dump_fails(spec), "a0.tar: key 0", "no member .txt")
    dump = ctl.dump(spec | {"on_error": "replace"})
    assert (dump["cls"].tolist(), unpadded(dump, "txt")) == ([4], [b"hi"])
    np.savez(ctl.folder / "d.npz", cls=[5])
    for parts in (["d.npz", "b.tar"], ["b.tar", "d.npz"], [["a0.tar", "d.npz"], "b.tar"]):
        assert_mentions(ctl.dump_fails(as_bytes({"mix": [{"data": part} for part in parts]})), "d.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_single_values_beside_the_samples_are_passed_over(ctl, save):
    extras = {"count": 10, "name": "train", "settings": {"a": 1}}
    save(ctl.folder / "a.npz", first=0.5, x=np.eye(3), **extras, y=np.arange(3))
    dump = ctl.dump("a.npz")
    assert set(dump) == {"_index", "x", "y"}
    assert_same(dump["x"], np.eye(3))
    assert_same(dump["y"], np.arange(3))
    assert_mentions(ctl.dump_fails(as_bytes({"path": "a.npz", "key": "count"})), '"count"', "0-d")
    save(ctl.folder / "a.npz", **extras)
    assert_mentions(ctl.dump_fails("a.npz"), "a.npz", "only single values", '"name"')


def test_stray_files_in_a_class_folder(ctl):
    strays = ["labels.csv", "cover.jpg", "cat/Thumbs.db", "cat/1.jpg.json", "dog/desktop.ini"]
    write_files(ctl.folder / "d", ["cat/1.jpg", "dog/1.JPG", *strays])
    (ctl.folder / "d/cat/notes.txt").symlink_to("nowhere")
    dump = ctl.dump(as_bytes("d", "image"))
    assert (unpadded(dump, "image"), dump["label"].tolist()) == ([b"cat/1.jpg", b"dog/1.JPG"], [0, 1])
    (ctl.folder / "d/cow").symlink_to("nowhere")
    assert_mentions(ctl.dump_fails(as_bytes("d", "image")), "d/cow", "leads nowhere")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("gs://bucket/{0..3}.tar", "URLs"),
        ("pipe:cat *.tar", "pipes"),
        ("~/data/*.npy", "not expanded"),
        ("$DATA/x.npy", "not expanded"),
        ("photo", "names that end in .jpg"),
    ],
)
def test_sources_written_as_for_other_tools(ctl, source, words):
    (ctl.folder / "photo").write_bytes(b"\xff\xd8\xff\xe0")
    assert_mentions(ctl.dump_fails(as_bytes(source)), words)


@pytest.mark.plain
@pytest.mark.parametrize("rows", [3, 1000, 5000])  # Past 1,024 keys in an object, and 4,096 in all.
def test_a_table_that_is_one_json_value_is_refused(ctl, rows):
    import pandas as pd

    frame = pd.DataFrame({"n": range(rows), "text": "a"} | dict.fromkeys("xyz", 0.5))
    orients = "columns", "index", "split", "table", "records", "values"
    texts = [frame.to_json(orient=orient, indent=indent) for orient in orients for indent in (0, 2)]
    texts += [frame.set_index("r" + frame.n.astype(str)).to_json(), frame.n.to_json()]
    texts += [json.dumps(frame.to_dict(kind), indent=i) for kind in ("list", "records") for i in (None, 2)]
    for text in texts:
        data = text.encode()
        files = {"a.json": data, "a.jsonl": data, "b.json": data + b"\n", "a.json.gz": gzip.compress(data, 1)}
        for name in files:
            (ctl.folder / name).write_bytes(files[name])
            assert_mentions(ctl.fails("inspect", {"path": name}), name, 'orient="records", lines=True')
    for text in frame.to_json(), frame.to_json(orient="records"), json.dumps(frame.to_dict("list")):
        (ctl.folder / "a.json").write_text(text)
        assert_mentions(ctl.fails("inspect", "a.json"), "a.json", 'orient="records", lines=True')
    frame.to_json(ctl.folder / "a.json", orient="records", lines=True)
    assert ctl.dump({"path": "a.json"})["n"].tolist() == list(range(rows))


@pytest.mark.plain
def test_row_labels_of_pandas_are_a_field_only_if_selected(ctl):
    import pandas as pd

    frame = pd.DataFrame({"n": [10, 11, 12, 13]})
    frame.to_parquet(ctl.folder / "a.parquet")
    frame.iloc[[3, 0, 1]].to_parquet(ctl.folder / "b.parquet")
    for data in "?.parquet", {"mix": {name: {"data": f"{name}.parquet"} for name in "ab"}}:
        assert ctl.dump({"data": data, "batch_size": 8}).keys() - {"source"} == {"n", "_index"}
    assert ctl.dump("?.parquet")["n"].tolist() == [10, 11, 12, 13, 13, 10, 11]
    labels = ctl.dump({"data": "b.parquet", "select": ["__index_level_0__"], "batch_size": 8})
    assert labels["__index_level_0__"].tolist() == [3, 0, 1]


def test_public_files_without_a_format(ctl, corpus):
    paths = [*corpus.glob("text/*"), *corpus.glob("safetensors/**/*.json")]
    assert paths
    for path in paths:
        assert_mentions(ctl.dump_fails(as_bytes(str(path))), path.name, "no known format")
        whole = {"path": str(path), "dtype": "uint8", "window": path.stat().st_size}
        assert ctl.dump(as_bytes(whole))["data"].tobytes() == path.read_bytes()


def test_an_open_waits_for_a_lease_and_shows_its_stage(ctl):
    ctl.env["TERM"] = "xterm"
    with SlowOpen(ctl.folder) as slow, ctl.start("check", slow.spec, stderr=slow.terminal) as process:
        slow.watch()
        assert process.wait(DEADLINE_S) == 0
