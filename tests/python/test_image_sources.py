"""Lists of image files and typed tar members, as Python gives and gets them."""

import io
import os
from concurrent.futures import ThreadPoolExecutor

import loaderd
import numpy as np
import pytest
from harness import Ctl, Daemon, wait_for
from loader_helpers import PLACES
from pictures import photo
from slowfs import CannotMount, SlowFs
from writers import write_files, write_tar


@pytest.mark.parametrize("count", [7, 20_000])
def test_paths_beside_labels(tmp_path, monkeypatch, count):
    monkeypatch.chdir(tmp_path)
    names = ["a.png", tmp_path / "b[1].png", b"c d.png"]
    images = np.stack([photo(seed, 6, 4) for seed in range(3)])
    for seed, name in enumerate(names):
        photo(seed, 6, 4).save(os.fsdecode(name))
    labels = np.random.default_rng(0).integers(3, size=count)
    data = {"image": [names[label] for label in labels], "label": labels}
    with loaderd.Loader(data, batch_size=7, shuffle=True, framework="numpy") as loader:
        batch = loader.peek()
        assert np.array_equal(batch["label"], labels[batch.indices])
        assert np.array_equal(batch["image"], images[batch["label"]])


def test_a_list_may_be_longer_than_a_spec_and_hold_any_name(tmp_path):
    long, odd = "/".join(["x" * 200] * 18) + ".jpg", "new\nline.jpg"
    write_files(tmp_path, [long, odd, "a.jpg"])
    options = {"batch_size": 1, "fields": {"image": {"as": "bytes"}}, "framework": "numpy"}
    for other, last in (long, "a.jpg"), ("a.jpg", odd):
        paths = [str(tmp_path / other)] * 19_999 + [str(tmp_path / last)]
        with loaderd.Loader(paths, subset=[19_999, 20_000], **options) as loader:
            assert loader.peek()["image"] == [last.encode()]


@pytest.fixture
def captions(tmp_path):
    texts = ["a cat", "", "ein Bär\0🐻", "x" * 70_000]
    members = {f"{i}.{'txt' if i % 2 else 'text'}": text.encode() for i, text in enumerate(texts)}
    for i in range(4):
        np.save(file := io.BytesIO(), np.full(3, i, "float32"))
        members[f"{i}.npy"] = file.getvalue()
    write_tar(tmp_path / "a.tar", members)
    return texts, {"data": tmp_path / "a.tar", "select": ["txt;text", "npy"], "batch_size": 4}


@pytest.mark.parametrize(("framework", "device"), PLACES)
def test_text_is_a_list_of_str(captions, framework, device):
    texts, keywords = captions
    with loaderd.Loader(framework=framework, device=device, **keywords) as loader:
        batch = loader.peek()
        assert batch["txt;text"] == texts
        assert batch["npy"].tolist() == [[i] * 3 for i in range(4)]


def test_a_transform_gets_a_str(captions):
    texts, keywords = captions

    def transform(sample):
        return len(sample["txt;text"]), sample["npy"].sum()

    with loaderd.Loader(transform=transform, num_workers=1, framework="numpy", **keywords) as loader:
        assert [field.tolist() for field in loader.peek()] == [[*map(len, texts)], [0, 3, 6, 9]]


@pytest.mark.parametrize("source", ["d", "d/cat/*.jpg"])
def test_one_worker_has_many_files_in_flight(tmp_path, monkeypatch, source):
    slowfs = SlowFs(tmp_path / "source", tmp_path / "mount")
    names = [f"d/cat/{number:03}.jpg" for number in range(640)]
    write_files(slowfs.source, names)
    try:
        slowfs.mount()
    except CannotMount as error:
        pytest.skip(f"FUSE cannot be mounted here: {error}")
    options = {"batch_size": 32, "prefetch": 1, "fields": {"image": {"length": 13}}, "framework": "numpy"}
    try:
        with Daemon(config={"workers": 1}) as daemon:
            monkeypatch.setenv("LOADERD_SOCKET", daemon.socket)
            (slowfs.path / names[0]).read_bytes()  # A glob's first file is looked at before the others.
            with loaderd.Loader(slowfs.path / source, **options) as loader:
                with ThreadPoolExecutor() as thread, slowfs.holding():
                    first = thread.submit(loader.peek)
                    wait_for(lambda: slowfs.waiting() >= 8, "the fingerprint's reads side by side")
                first.result()
                # Or the one worker could be held on the last file of a batch that it makes ahead.
                wait_for(lambda: Ctl(tmp_path, daemon).streams()[0]["ready_slots"] == 2, "a full ring")
                with slowfs.holding():
                    loader.skip(10)
                    wait_for(lambda: slowfs.waiting() >= 8, "reads side by side")
                assert [row.tobytes().decode() for row in loader.peek()["image"]] == names[320:352]
    finally:
        slowfs.unmount()
