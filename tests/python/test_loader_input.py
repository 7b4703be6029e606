"""What a loader takes as data and keywords, and what it refuses."""

import collections
import pickle

import loaderd
import numpy as np
import pytest
from loader_helpers import numbers, seen


def load(data, **keywords):
    return loaderd.Loader(data, **{"framework": "numpy", "batch_size": 7} | keywords)


def test_arrays_in_any_layout_just_work(tmp_path):
    base = np.random.default_rng(0).normal(size=(30, 6, 4))
    np.save(tmp_path / "x.npy", base)
    arrays = {
        "left": base[:, :2],
        "right": base[:, 2:],
        "fortran": np.asfortranarray(base),
        "reversed": base[::-1, :, ::2],
        "swapped": base.astype(">f4"),
        "read_only": np.broadcast_to(base[0], base.shape),
        "mapped": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "bool": base > 0,
        "list": list(range(30)),
    }
    batches = list(load(arrays | {"file": tmp_path / "x.npy"}, shuffle=True))
    assert len(batches) == 5
    for batch in batches:
        assert list(batch.as_dict()) == [*arrays, "file"]
        for got, expected in zip(batch, [*arrays.values(), base], strict=True):
            assert got.flags.c_contiguous and got.flags.writeable and got.dtype.isnative
            assert np.array_equal(got, np.asarray(expected)[batch.indices])


def test_tuples_are_fields_and_lists_are_joined(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.arange(3))
    np.save(tmp_path / "b.npy", np.arange(3, 6))
    monkeypatch.chdir(tmp_path)
    fields, joined = load(("a.npy", np.arange(3, 6))), load(["a.npy", tmp_path / "b.npy"])
    monkeypatch.chdir("/")
    assert {name: got.tolist() for name, got in fields.peek().as_dict().items()} == {
        "0": [0, 1, 2],
        "1": [3, 4, 5],
    }
    assert seen(joined) == list(range(6))
    assert joined.classes is None
    named = collections.namedtuple("Pair", "x y")(np.arange(3), np.arange(3))
    assert list(load(named).peek().as_dict()) == ["x", "y"]


@pytest.mark.parametrize(
    ("subset", "expected"),
    [([2, 5], [2, 3, 4]), (range(2, 5), [2, 3, 4]), (range(6, 0, -2), [6, 4, 2]), (np.array([9, 2]), [9, 2])],
)
def test_subset(subset, expected):
    assert seen(numbers(batch_size=np.int64(2), subset=subset)) == expected


def test_select_and_dtype(pictures):
    loader = load({"x": pictures, "y": np.arange(100)}, select=["y"], fields={"y": {"dtype": np.float16}})
    (y,) = pickle.loads(pickle.dumps(loader.peek()))
    assert (y.dtype, y.tolist()) == (np.float16, list(range(7)))


def test_several_devices_give_a_list_for_each_field():
    batch = numbers(batch_size=4, devices=["cpu", ["cpu", "cpu"]]).peek()
    assert [shard.tolist() for shard in batch[0]] == [[0, 1], [2, 3], [2, 3]]
    assert batch.indices.tolist() == [0, 1, 2, 3]


def test_class_folder_has_classes(tmp_path):
    image = pytest.importorskip("PIL.Image")
    for name in ["dog", "cat"]:
        (tmp_path / name).mkdir()
        image.new("RGB", (4, 4)).save(tmp_path / name / "0.png")
    loader = load(tmp_path)
    assert (loader.classes, loader.peek()[1].tolist()) == (["cat", "dog"], [0, 1])


X = np.zeros((10, 4, 4, 3), np.uint8)


def options(**given):
    return {"fields": {"data": given}}


@pytest.mark.parametrize(
    ("data", "keywords", "error", "message"),
    [
        (X, {"shufle": True}, TypeError, "did you mean 'shuffle'"),
        (X, {"drop_last": True}, TypeError, 'tail="drop"'),
        (X, {"batch_size": 0}, ValueError, "batch_size"),
        (X, {"seed": object()}, TypeError, "cannot hold"),
        (X, {"framework": "tensorflow"}, ValueError, "one of torch"),
        (X, {"device": "cuda:0"}, ValueError, "NumPy has no GPU"),
        (X, {"device": "cpu", "devices": ["cpu"]}, ValueError, "only one"),
        (X, {"num_workers": 2}, ValueError, "written in Python"),
        (X, {"group": 3}, TypeError, "group"),
        (X, {"fields": ["data"]}, TypeError, "fields"),
        (X, {"fields": {"date": {"cast": "float32"}}}, ValueError, "date"),
        (X, options(cast="float33"), TypeError, "numpy has no float33"),
        (X, options(cast="float32") | {"copy": False}, ValueError, "copy=False"),
        (X, options(layout="nchw"), ValueError, "chw"),
        (X[:, 0, 0], options(layout="chw"), ValueError, "shape"),
        (X, options(normalize={"mean": [0, 0]}), ValueError, "2 values"),
        (X, options(normalize={"std": 0}), ValueError, "std of 0"),
        (X, options(normalize=True), ValueError, "mean"),
        (X, options(normalize={}, cast="uint8"), ValueError, "float"),
        ((X, X[:9]), {}, ValueError, "10.* 9|9.* 10"),
        (np.array([None, 1]), {}, TypeError, "dtype object"),
        ({"x": np.array(["a"])}, {}, TypeError, "'x' has the dtype"),
        ({"x": [[1], [2, 3]]}, {}, ValueError, "'x' is ragged"),
        ({"x": 3}, {}, ValueError, "single number"),
        (X[:0], {}, ValueError, "sample"),
        (iter([1]), {}, TypeError, "__len__"),
        ("missing.npy", {}, FileNotFoundError, "missing.npy"),
    ],
)
def test_bad_input_is_a_clear_exception(data, keywords, error, message):
    with pytest.raises(error, match=message):
        list(load(data, **keywords))


def test_list_of_indices_as_a_subset_asks_for_an_array():
    with pytest.raises(ValueError, match=r"numpy\.array"):
        numbers(batch_size=1, subset=[1, 5, 7]).peek()


def test_closed_loader_refuses_every_use():
    with numbers(batch_size=10) as loader:
        batches = iter(loader)
        next(batches)
    loader.close()
    for use in [batches.__next__, loader.__len__, loader.peek, loader.state_dict, lambda: list(loader)]:
        with pytest.raises(ValueError, match="closed"):
            use()


def test_stream_that_fails_keeps_failing_instead_of_ending():
    batches = iter(load(np.array([1, 300]), fields={"data": {"dtype": "uint8"}}))
    for _ in range(2):
        with pytest.raises(ValueError, match="300"):
            next(batches)
