"""WebDataset tars, their index and its cache."""

import gzip
import os
import random
import tarfile

import numpy as np
import pytest
from harness import Ctl
from reference_order import epoch_order
from writers import as_bytes, assert_mentions, patch, unpadded, write_tar


def labelled(first, count):
    pairs = [[(f"{i}.bin", b"sample %d" % i), (f"{i}.cls", b"%d" % i)] for i in range(first, first + count)]
    return [member for pair in pairs for member in pair]


def labels(path, **spec):
    return {"data": str(path), "select": ["cls"], "batch_size": 64} | spec


def field_names(ctl, source):
    return [field["name"] for field in ctl.json("inspect", source)["fields"]]


def read_with_tarfile(path):
    samples = {}
    with tarfile.open(path) as tar:
        for member in filter(tarfile.TarInfo.isreg, tar):
            folder, _, name = member.name.rpartition("/")
            stem, extension = name.split(".", 1)
            samples.setdefault((folder, stem), {})[extension] = tar.extractfile(member).read()
    return list(samples.values())


def read_with_webdataset(path):
    stages = pytest.importorskip("webdataset.tariterators")
    with path.open("rb") as stream:
        samples = stages.group_by_keys(stages.tar_file_expander([{"url": str(path), "stream": stream}]))
        return [{name: data for name, data in each.items() if name[:2] != "__"} for each in samples]


@pytest.mark.parametrize(
    "read", [read_with_tarfile, pytest.param(read_with_webdataset, marks=pytest.mark.plain)]
)
def test_public_tars(ctl, corpus, read):
    paths = sorted(corpus.glob("webdataset/*/*"))
    assert paths
    for path in paths:
        if path.suffix == ".tgz":
            assert_mentions(ctl.dump_fails(path), path.name, "gzipped tar", "gunzip")
            (ctl.folder / "unpacked.tar").write_bytes(gzip.decompress(path.read_bytes()))
            path = ctl.folder / "unpacked.tar"
        samples = read(path)
        names = [name for name in samples[0] if name != "cls"]
        dump = ctl.dump(as_bytes(str(path), *names, length=max(len(s[n]) for s in samples for n in names)))
        for name in names:
            assert unpadded(dump, name) == [sample[name] for sample in samples]
        if "cls" in samples[0]:
            assert dump["cls"].tolist() == [int(sample["cls"]) for sample in samples]


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_random_tars_shuffle_as_one(ctl, kind):
    chance = random.Random(kind)
    for shard in range(3):
        members = [
            (
                f"{'é.' * (i % 3 * 20)}d/{i}.{name}",
                chance.randbytes(chance.choice([0, 1, 511, 512, 513, 20_000])),
            )
            for i in range(40)
            for name in ("a", "b.c")
        ]
        chance.shuffle(members)
        write_tar(ctl.folder / f"{shard}.tar", members, format=kind)
    samples = [sample for shard in range(3) for sample in read_with_tarfile(ctl.folder / f"{shard}.tar")]
    dump = ctl.dump(as_bytes("{0..2}.tar", "a", "b.c", length=600, shuffle=True))
    assert dump["_index"].tolist() == epoch_order(120, shuffle=True).tolist()
    for name in ("a", "b.c"):
        assert unpadded(dump, name) == [samples[i][name][:600] for i in dump["_index"]]


@pytest.mark.parametrize(("tail", "rows"), [("keep", 10), ("pad", 10), ("uneven", 10), ("drop", 8)])
def test_one_small_tar_serves_four_ranks(ctl, tail, rows):
    spec = labels(write_tar(ctl.folder / "a.tar", labelled(0, 10)), batch_size=2, world=4, tail=tail)
    got = []
    for rank in range(4):
        # One step ends the epoch only under "drop", and two end it under the others.
        steps = 1 if tail == "drop" else 2
        got += ctl.dump(spec, "--rank", rank, "--steps", steps, "--save-state", "state")["cls"].tolist()
        assert '"epoch": 1' in (ctl.folder / "state").read_text()
    assert sorted(got) == list(range(rows))


def test_the_key_ends_at_the_first_dot_of_the_last_component(ctl):
    skipped = ["README", "__meta__/x.cls", "v1.0/._a.cls", ".DS_Store", ".ipynb_checkpoints/1.cls"]
    write_tar(
        ctl.folder / "a.tar",
        {"./v1.0/a.cls": b" -7\n", "./v1.0/a.left.PNG": b"x"} | dict.fromkeys(skipped, b"1"),
    )
    assert field_names(ctl, "a.tar") == ["cls", "left.png"]
    assert ctl.dump(labels("a.tar"))["cls"].tolist() == [-7]


def test_links_and_folders_are_no_samples(ctl):
    with tarfile.open(write_tar(ctl.folder / "a.tar", labelled(0, 1)), "a") as tar:
        for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE, tarfile.FIFOTYPE):
            info = tarfile.TarInfo("1.cls")
            info.type, info.linkname = kind, "x" * 200
            tar.addfile(info)
    assert ctl.dump(labels("a.tar"))["cls"].tolist() == [0]


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_of_9_gib(ctl, kind):
    info = tarfile.TarInfo("0.bin")
    info.size = 9 << 30
    rest = write_tar(ctl.folder / "a.tar", [("0.cls", b"5"), *labelled(1, 1)]).read_bytes()
    (ctl.folder / "a.tar").write_bytes(info.tobuf(kind))
    patch(ctl.folder / "a.tar", len(info.tobuf(kind)) + info.size, rest)
    dump = ctl.dump(as_bytes("a.tar", "bin", length=8))
    assert (dump["cls"].tolist(), unpadded(dump, "bin")) == ([5, 1], [bytes(8), b"sample 1"])
    spec = {"data": "a.tar", "fields": {"bin": {"image": {"size": 4}}}, "batch_size": 1}
    assert_mentions(ctl.dump_fails(spec), "a.tar: member 0.bin", "limit is 1")


def test_keys_belong_to_their_tar(ctl):
    write_tar(ctl.folder / "1.tar", {"0.cls": b"1"})
    write_tar(ctl.folder / "2.tar", {})
    write_tar(ctl.folder / "3.tar", {"0.cls": b"3"})
    assert ctl.dump(labels("*.tar"))["cls"].tolist() == [1, 3]
    write_tar(ctl.folder / "4.tar", [("0.cls", b"1"), ("1.cls", b"1"), ("0.cls", b"2")])
    assert_mentions(ctl.dump_fails(labels("*.tar")), "4.tar", "0.cls twice")


def test_a_missing_member_is_a_bad_sample(ctl):
    members = {"0.jpg": b"a", "1.jpg": b"b", "0.cls": b"5", "1.cls": b"6"}
    dump = ctl.dump(as_bytes(str(write_tar(ctl.folder / "whole.tar", members)), "jpg"))
    assert (unpadded(dump, "jpg"), dump["cls"].tolist()) == ([b"a", b"b"], [5, 6])
    del members["1.cls"]
    write_tar(ctl.folder / "a.tar", members)
    write_tar(ctl.folder / "b.tar", {"7.cls": b"7"})
    write_tar(ctl.folder / "c.tar", {"8.cls": b"cat", "8.jpg": b"c", "9.cls": b"9", "9.jpg": b"d"})
    assert_mentions(ctl.dump_fails(as_bytes("a.tar", "jpg")), "a.tar: key 1", "no member .cls")
    assert_mentions(ctl.dump_fails(as_bytes(["b.tar", "whole.tar"], "jpg")), "b.tar: key 7", "no member .jpg")
    assert_mentions(ctl.dump_fails(as_bytes("c.tar", "jpg")), "c.tar: member 8.cls", "not a class number")
    for dtype in ("uint8", "int32"):
        fields = {"jpg": {"length": 2, "dtype": dtype, "pad_value": 1}, "cls": {"dtype": dtype}}
        dump = ctl.dump(as_bytes("?.tar", fields=fields, on_error="replace"))
        assert (dump["jpg"].tolist(), dump["cls"].tolist()) == ([[97, 1], [100, 1]], [5, 9])


def test_bytes_need_a_length(ctl):
    write_tar(ctl.folder / "a.tar", labelled(0, 2))
    assert_mentions(ctl.dump_fails("a.tar"), "fields.bin", "a.tar", '"length"', '"select"')
    write_tar(ctl.folder / "a.tar", {"0.a": b"", "0.a_length": b""})
    assert_mentions(ctl.dump_fails(as_bytes("a.tar", "a")), "a_length", "rename")
    write_tar(ctl.folder / "a.tar", {"0." + "a" * 250: b""})
    assert_mentions(ctl.dump_fails(as_bytes("a.tar", "a" * 250)), "_length", "limit")


DAMAGE = {
    "within the member 1.bin": lambda tar: tar[: 2048 + 515],
    "truncated at byte 2048, after the member 0.cls": lambda tar: tar[:2048],
    "truncated at byte 0": lambda tar: tar[:300],
    "damaged header at byte 2048": lambda tar: tar[:2048] + b"?" + tar[2049:],
    "zeros in place of a header": lambda tar: tar[:2048] + bytes(512) + tar[2560:],
    "joined with cat": lambda tar: tar + tar,
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damaged_tars_are_refused(ctl, words):
    path = write_tar(ctl.folder / "a.tar", labelled(0, 3))
    path.write_bytes(DAMAGE[words](path.read_bytes()))
    assert_mentions(ctl.dump_fails(labels(path)), "a.tar", words)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({f"x.{i}.jpg": b"" for i in range(257)}, "limit of 256 fields"),
        ({"x" * 5000 + ".jpg": b""}, "limit of 4095 bytes"),
        ({"x" * 2**20 + ".jpg": b""}, "limit of 1 MiB"),
        ({"README": b""}, "no samples"),
    ],
)
def test_limits(ctl, members, words):
    assert_mentions(ctl.fails("inspect", write_tar(ctl.folder / "a.tar", members)), "a.tar", words)


def test_a_rewritten_tar_is_seen_and_fails_its_streams(ctl):
    path = write_tar(ctl.folder / "a.tar", labelled(100, 500))
    ctl.dump(labels(path), "--steps", 1, "--save-state", "state")
    other = write_tar(ctl.folder / "b.tar", labelled(200, 500)).read_bytes()
    assert len(other) == path.stat().st_size
    with ctl.consumer(labels(path)) as consumer:
        patch(path, 0, other)
        assert_mentions(consumer.communicate()[1], "a.tar", "changed while in use")
    assert ctl.dump(labels(path))["cls"].tolist() == list(range(200, 700))
    assert "other data" in ctl.dump_fails(labels(path), "--state", "state")


def test_the_cache_is_used_checked_and_rebuilt(start_daemon, tmp_path):
    path = write_tar(tmp_path / "a.tar", labelled(1000, 1000))

    def load():
        # A new daemon, which shares no index in memory.
        ctl = Ctl(tmp_path, start_daemon(env={"XDG_CACHE_HOME": str(tmp_path / "new" / "cache")}))
        first = ctl.dump(labels(path))["cls"][0]
        [index] = (tmp_path / "new" / "cache" / "loaderd").iterdir()
        return first, index, index.stat().st_ino, index.read_bytes()

    first, index, inode, saved = load()
    assert first == 1000 and len(saved) <= 32 * 2000
    assert load() == (first, index, inode, saved)
    for damaged in (saved[:10], saved[:-1], saved[:80] + b"\xff" + saved[81:]):
        index.write_bytes(damaged)
        assert load()[::3] == (first, saved)
    before = path.stat()
    patch(path, 1536, b"9")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load()[0] == 9000


def test_entries_unused_for_a_month_are_pruned(start_daemon, tmp_path):
    cache = tmp_path / "loaderd"

    def load(name):
        Ctl(tmp_path, start_daemon(env={"XDG_CACHE_HOME": str(tmp_path)})).dump(labels(name))

    def age(path, days):
        path.touch()
        os.utime(path, (path.stat().st_mtime - days * 86400,) * 2)
        return path

    for name in ("a.tar", "b.tar"):
        write_tar(tmp_path / name, labelled(0, 2))
    load("a.tar")
    [used] = cache.iterdir()
    kept = {age(used, 31), age(cache / f"{1:016x}.index", 29), age(cache / "notes.index", 31)}
    old = {age(cache / f"{2:016x}.index", 31), age(cache / f"{3:016x}.index.Ab12Cd", 31)}
    load("a.tar")
    assert set(cache.iterdir()) == kept | old
    load("b.tar")
    assert set(cache.iterdir()) & (kept | old) == kept


def test_a_cache_that_cannot_be_written_is_no_error(start_daemon, tmp_path):
    path = write_tar(tmp_path / "a.tar", labelled(0, 3))
    ctl = Ctl(tmp_path, start_daemon(env={"XDG_CACHE_HOME": str(path)}))
    assert ctl.dump(labels(path))["cls"].tolist() == [0, 1, 2]


@pytest.mark.plain  # For its time alone.
def test_ten_thousand_tars_under_few_descriptors(start_daemon, tmp_path):
    header = tarfile.TarInfo("0.bin")
    header.size = 4
    for i in range(10_000):
        (tmp_path / f"{i}.tar").write_bytes(header.tobuf() + i.to_bytes(512, "little") + bytes(1024))
    for limit in (1024, 256):  # The second finds the indexes cached.
        ctl = Ctl(tmp_path, start_daemon(ulimit=f"-n {limit}", env={"XDG_CACHE_HOME": str(tmp_path)}))
        dump = ctl.dump(as_bytes("*.tar", "bin", length=4, shuffle=True, batch_size=500))
        assert np.array_equal(dump["bin"].view("<u4")[:, 0], epoch_order(10_000, shuffle=True))
