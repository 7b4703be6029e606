"""What arrives equals what NumPy reads from the same files."""

import gzip
import struct

import numpy as np
import pytest
from harness import assert_same, gpu, random_array
from reference_order import epoch_order

DTYPES = [np.dtype(code) for code in "?BbHhIiLlefdgFDG"]
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path):
    data = gzip.decompress(path.read_bytes())
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return np.frombuffer(data, IDX_TYPES[data[2]], offset=4 + 4 * len(shape)).reshape(shape)


def check_shuffled(ctl, data, expected, device="cpu", **keys):
    spec = {"data": data, "batch_size": 4, "shuffle": True, "seed": 3} | keys
    got = ctl.dump(spec, "--device", device)
    order = epoch_order(len(next(iter(expected.values()))), shuffle=True, seed=3)
    assert_same(got.pop("_index"), order)
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(got[name], array[order])


@pytest.mark.parametrize("layout", "CF")
@pytest.mark.parametrize("byte_order", "<>")
def test_every_npy_dtype(ctl, device, byte_order, layout):
    arrays = {}
    for seed, dtype in enumerate(DTYPES):
        array = random_array(seed, (11, 3, 5), dtype.newbyteorder(byte_order))
        arrays[dtype.name] = ctl.save(f"{dtype.name}.npy", np.asarray(array, order=layout))
    check_shuffled(ctl, {name: f"{name}.npy" for name in arrays}, arrays, device)


@pytest.mark.parametrize("major", [1, 2, 3])
def test_every_npy_version(ctl, tmp_path, major):
    array = random_array(major, (9, 2), "float32")
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version=(major, 0))
    check_shuffled(ctl, "x.npy", {"data": array})


def test_rows_of_any_size(ctl, device):
    shapes = [(), (0,), (3, 0, 2), (1,) * 20, (7,), (63,), (64,), (65,), (4097,), (300_001,)]
    arrays = {f"f{i}": ctl.save(f"{i}.npy", random_array(i, (10, *shape))) for i, shape in enumerate(shapes)}
    check_shuffled(ctl, {name: f"{name[1:]}.npy" for name in arrays}, arrays, device)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_idx_type(ctl, tmp_path, pack):
    arrays = {f"t{code}": random_array(code, (13, 2, 3), dtype) for code, dtype in IDX_TYPES.items()}
    for code, (name, array) in zip(IDX_TYPES, arrays.items(), strict=True):
        (tmp_path / name).write_bytes(pack(struct.pack(">HBB3I", 0, code, 3, *array.shape) + array.tobytes()))
    check_shuffled(ctl, {name: name for name in arrays}, arrays)


def test_raw_binary_at_an_odd_offset(ctl, tmp_path, device):
    array = random_array(0, (17, 3, 2), "int32")
    (tmp_path / "x.bin").write_bytes(b"hello" + array.tobytes())
    source = {"path": "x.bin", "dtype": "int32", "shape": [3, 2], "offset": 5}
    check_shuffled(ctl, source, {"data": array}, device)


@pytest.mark.parametrize(
    ("source", "numbers"),
    [
        ("part-*.npy", range(12)),
        ("part-?.npy", range(10)),
        ("part-{8..11}.npy", range(8, 12)),
        (["part-3.npy", "part-1?.npy", "part-3.npy"], [3, 10, 11, 3]),
        ({"path": "part-*.npy"}, range(12)),
    ],
)
def test_files_are_joined_in_natural_order(ctl, source, numbers):
    parts = [ctl.save(f"part-{i}.npy", random_array(i, (i % 4, 2), "int16")) for i in range(12)]
    check_shuffled(ctl, source, {"data": np.concatenate([parts[i] for i in numbers])})


def test_select_leaves_fields_out(ctl):
    arrays = {name: ctl.save(f"{name}.npy", random_array(ord(name), (6, 2))) for name in "abc"}
    del arrays["b"]
    check_shuffled(ctl, {name: f"{name}.npy" for name in "abc"}, arrays, select=["c", "a"])


@pytest.mark.parametrize("target", ["uint8", "int16", "int64", "float16", "float32", "float64"])
def test_dtype_converts_like_numpy(ctl, target):
    values = np.random.default_rng(0).uniform(0, 127, (10, 37))
    types = ["u1", "i1", ">u2", "<i4", ">i8", "<u8"] + (["<f2", ">f4", "<f8"] if "float" in target else [])
    arrays = {f"f{i}": ctl.save(f"f{i}.npy", values.astype(dtype)) for i, dtype in enumerate(types)}
    expected = {name: array.astype(target) for name, array in arrays.items()}
    fields = {name: {"dtype": target} for name in arrays}
    check_shuffled(ctl, {name: f"{name}.npy" for name in arrays}, expected, fields=fields)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("subset", [(5, 16), [19, 0, 7, 7, 3]])
def test_subset(ctl, subset, shuffle):
    array = ctl.save("x.npy", random_array(0, (20, 3)))
    ctl.save("picked.npy", np.array(subset, ">i4"))
    spec = {"data": "x.npy", "batch_size": 4, "shuffle": shuffle}
    got = ctl.dump(spec | {"subset": subset if isinstance(subset, tuple) else "picked.npy"})
    order = epoch_order(20, shuffle=shuffle, subset=subset)
    assert_same(got["_index"], order)
    assert_same(got["data"], array[order])


@pytest.mark.filterwarnings("ignore:.*Python 2")
def test_public_npy_files(ctl, corpus):
    paths = sorted(corpus.glob("npy/**/*.npy"))
    assert paths
    for path in paths:
        try:
            expected = np.load(path)
        except ValueError:  # A pickle.
            expected = None
        if expected is None or expected.dtype.kind not in "biufc":
            assert path.name in ctl.dump_fails(path)
        elif expected.dtype == bool:  # One file holds bytes other than 0 and 1, which NumPy takes for true.
            assert_same(ctl.dump(path)["data"].view(np.uint8) != 0, expected.view(np.uint8) != 0)
        else:
            assert_same(ctl.dump(path)["data"], expected)


def test_public_idx_files(ctl, corpus):
    paths = sorted(corpus.glob("idx/**/*.gz"))
    assert paths
    for path in paths:
        assert_same(ctl.dump(path)["data"], read_idx(path))


@pytest.mark.gpu
def test_mnist_comes_back_from_the_gpus_once_and_byte_for_byte(ctl, corpus):
    paths = {
        "image": corpus / "idx/mnist/t10k-images-idx3-ubyte.gz",
        "label": corpus / "idx/mnist/t10k-labels-idx1-ubyte.gz",
    }
    data = {name: str(path) for name, path in paths.items()}
    spec = {"data": data, "batch_size": 128, "shuffle": True, "seed": 7, "world": 3}
    ranks = [ctl.dump(spec | {"devices": [gpu(2 * r), gpu(2 * r + 1)]}, "--rank", r) for r in range(3)]
    indices = np.concatenate([rank["_index"] for rank in ranks])
    assert_same(np.sort(indices), np.arange(10_000))
    assert np.mean(np.diff(indices) == 1) < 0.01
    for name, path in paths.items():
        assert_same(np.concatenate([rank[name] for rank in ranks]), read_idx(path)[indices])
