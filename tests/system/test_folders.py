"""Folders of class folders. The files are delivered as bytes; decoding has tests of its own."""

import os
from pathlib import Path

import pytest
from writers import as_bytes, assert_mentions, unpadded, write_files

AWKWARD = [
    "10/1.jpg",
    "2/a/2.PNG",
    "2/a/x/0.jpeg",
    "2/a-b/1.webp",
    "2/a/10.bmp",
    "2/z.jpg",
    "B/1.tif",
    "é/ü.png",
]


def load(ctl, source):
    dump = ctl.dump(as_bytes(source, "image"))
    return [name.decode() for name in unpadded(dump, "image")], dump["label"].tolist()


def test_order_is_by_folder_and_then_by_name(ctl):
    write_files(ctl.folder / "d", [*AWKWARD, "2/notes.txt", "top.jpg"])
    names = [
        "10/1.jpg",
        "2/z.jpg",
        "2/a/10.bmp",
        "2/a/2.PNG",
        "2/a-b/1.webp",
        "2/a/x/0.jpeg",
        "B/1.tif",
        "é/ü.png",
    ]
    assert load(ctl, "d/") == (names, [0, 1, 1, 1, 1, 1, 2, 3])
    assert ctl.json("inspect", "d")["classes"] == ["10", "2", "B", "é"]


@pytest.mark.plain
def test_folders_equal_torchvisions(ctl, corpus):
    datasets = pytest.importorskip("torchvision.datasets")
    write_files(ctl.folder / "d", AWKWARD)
    (ctl.folder / "d/B/link").symlink_to("../2/a")
    for root in [ctl.folder / "d", *sorted(corpus.glob("imagefolder/*"))]:
        theirs = datasets.ImageFolder(root, loader=lambda path: Path(path).read_bytes())
        dump = ctl.dump(as_bytes(str(root), "image", length=1 << 20))
        assert list(zip(unpadded(dump, "image"), dump["label"], strict=True)) == list(theirs)
        assert ctl.json("inspect", root)["classes"] == theirs.classes


def test_names_that_start_with_a_dot_are_skipped(ctl):
    hidden = [".ipynb_checkpoints/1.jpg", "cat/.DS_Store", "cat/._1.jpg", "dog/.thumbs/1.jpg"]
    write_files(ctl.folder / "d", ["cat/1.jpg", "dog/1.jpg", *hidden])
    assert load(ctl, "d") == (["cat/1.jpg", "dog/1.jpg"], [0, 1])


def test_classes_fix_the_numbering(ctl):
    write_files(ctl.folder, ["train/a/1.jpg", "train/b/1.jpg", "train/c/1.jpg", "val/a/1.jpg"])
    (ctl.folder / "val/c").symlink_to("../train/c")
    assert load(ctl, "val")[1] == [0, 1]
    assert load(ctl, {"path": "val", "classes": ["a", "b", "c"]})[1] == [0, 2]
    assert load(ctl, {"path": ["val", "train"], "classes": ["c", "b", "a"]})[1] == [2, 0, 2, 1, 0]
    assert_mentions(ctl.dump_fails(as_bytes(["train", "val"], "image")), "val", "other classes")
    mix = {"mix": [{"data": "train"}, {"data": "val"}]}
    assert_mentions(ctl.dump_fails(as_bytes(mix, "image")), "val", "other classes")
    for classes, words in [
        (["a", "b"], "val/c"),
        (["a", "c", "a"], "different"),
        ([1], "names"),
        ("a", "list"),
    ]:
        assert_mentions(ctl.dump_fails(as_bytes({"path": "val", "classes": classes})), "data.classes", words)
    (ctl.folder / "val/b").mkdir()
    assert load(ctl, "val")[1] == [0, 2]


def test_a_class_name_need_not_be_text(ctl):
    write_files(ctl.folder, ["d/a/1.jpg", "d/b/1.jpg"])
    os.rename(ctl.folder / "d/b", os.fsencode(ctl.folder) + b"/d/\xff\x1b")
    classes = ctl.json("inspect", "d")["classes"]
    assert classes == ["a", "\\xff\\x1b"]
    assert load(ctl, {"path": "d", "classes": classes[::-1]})[1] == [1, 0]


def test_a_new_stream_lists_afresh_and_an_old_state_follows_only_a_move(ctl):
    write_files(ctl.folder / "d", [f"a/{i}.jpg" for i in range(200)])
    ctl.dump(as_bytes("d", "image"), "--steps", 1, "--save-state", "state")
    (ctl.folder / "d").rename(ctl.folder / "e")
    spec = as_bytes("e", "image")
    assert len(ctl.dump(spec, "--state", "state")["label"]) == 200 - 16
    with ctl.consumer(spec) as consumer:
        write_files(ctl.folder / "e", ["a/0a.jpg"])
        assert len(load(ctl, "e")[0]) == 201
        assert "another number of samples" in ctl.dump_fails(spec, "--state", "state")
        (ctl.folder / "e/a/1.jpg").unlink()
        assert_mentions(consumer.communicate()[1], "a/1.jpg", "deleted while in use")
    assert "other data" in ctl.dump_fails(spec, "--state", "state")


def test_folders_that_cannot_be_used(ctl):
    write_files(ctl.folder, ["flat/1.jpg", "loop/a/b/1.jpg", "deep/" + "a/" * 40 + "1.jpg", "pipe/a/1.jpg"])
    (ctl.folder / "loop/a/b/up").symlink_to("..")
    os.mkfifo(ctl.folder / "pipe/a/2.jpg")
    assert_mentions(ctl.fails("inspect", "flat"), "flat", "no class folders")
    assert_mentions(ctl.fails("inspect", "loop"), "a/b/up", "remove the link")
    assert_mentions(ctl.fails("inspect", "deep"), "limit of 32")
    assert_mentions(ctl.dump_fails(as_bytes("pipe", "image")), "a/2.jpg", "pipe")
