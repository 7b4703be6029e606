"""What the tests of URLs share. In their specs, "@" stands for a folder or a bucket."""

import io
import json

import numpy as np
from harness import assert_same, random_array
from writers import write_tar

KIB, MIB = 1 << 10, 1 << 20
INDEX = ".loaderd-index"
RAGGED = {"fields": {"t": {"length": "ragged"}}}
IMAGE = {"fields": {"image": {"image": {"size": 16}}}}


def at(root, spec):
    """The spec with `root` in place of each "@"."""
    return json.loads(json.dumps(spec).replace("@", root))


def assert_dumps_equal(got, expected):
    assert got.keys() == expected.keys()
    for name in expected:
        assert_same(got[name], expected[name])


def assert_as_local(ctl, spec, *arguments, root="s3://b"):
    assert_dumps_equal(ctl.dump(at(root, spec), *arguments), ctl.dump(at("b", spec), *arguments))


def write_shards(folder, shards, samples, sample_bytes, seed=0):
    """Gives a spec, and the tars' size."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        rows = random_array(seed + shard, (samples, sample_bytes))
        write_tar(folder / f"{shard}.tar", {f"{i}.bin": row.tobytes() for i, row in enumerate(rows)})
    spec = {"data": "@/*.tar", "fields": {"bin": {"length": sample_bytes}}, "batch_size": 8, "shuffle": True}
    return spec, sum(path.stat().st_size for path in folder.glob("*.tar"))


def write_rows(ctl, name="x", rows=256, row_bytes=16 * KIB):
    ctl.save(f"b/{name}.npy", random_array(rows, (rows, row_bytes)))
    return {"data": f"@/{name}.npy", "batch_size": 8, "shuffle": True}


def index(ctl, spec, folder="b"):
    reply = ctl.json("index", at("s3://b", spec), "--out", f"{folder}/{INDEX}")
    assert reply["url"] == f"s3://{folder}/{INDEX}"


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
