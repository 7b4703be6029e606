"""Mixes, against the order that docs/order.md specifies."""

import random

import numpy as np
import pytest
from reference_order import mix_order, mix_quotas
from writers import as_bytes, assert_mentions, unpadded, write_files, write_tar


def make_mix(ctl, sizes, weights, **spec):
    """Each sample is its own index in the parts joined end to end."""
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    entries = [{"data": f"{i}.npy", "weight": weight} for i, weight in enumerate(weights)]
    for i, part in enumerate(parts):
        ctl.save(f"{i}.npy", part)
    data = {"mix": entries, "epoch_size": spec.pop("epoch_size", None)}
    return {"data": data, "batch_size": 16, "shuffle": True} | spec, parts


def test_each_part_goes_on_through_its_data_across_epochs(ctl):
    spec, _ = make_mix(ctl, [10, 1000], [3, 1], epoch_size=400)
    dump = ctl.dump(spec, "--epochs", 10)
    assert [np.bincount(epoch).tolist() for epoch in dump["source"].reshape(10, 400)] == [[300, 100]] * 10
    assert np.bincount(dump["data"]).tolist() == [300] * 10 + [1] * 1000
    assert np.array_equal(dump["source"], dump["data"] >= 10)


def test_golden_order(ctl):
    spec, _ = make_mix(ctl, [3, 10], [1, 2], epoch_size=6, seed=7)
    assert ctl.dump(spec, "--epochs", 2)["data"].tolist() == [5, 7, 12, 2, 11, 1, 4, 10, 0, 0, 8, 9]


@pytest.mark.parametrize("seed", range(6))
def test_random_mixes_follow_the_specification(ctl, seed):
    chance = random.Random(seed)
    weights = [chance.choice([0, 0.3, 1, 1, 2.5]) for _ in range(chance.randrange(5))] + [0.7]
    sizes = [chance.choice([2, 9, 300]) for _ in weights]
    size, shuffle = chance.randrange(50, 200), seed > 0
    spec, parts = make_mix(ctl, sizes, weights, epoch_size=size, seed=seed, shuffle=shuffle)
    spec["data"]["mix"][0]["subset"], parts[0] = [1, sizes[0]], parts[0][1:]
    if len(parts) > 1:
        spec["data"]["mix"][-1]["subset"] = "picked.npy"
        parts[-1] = parts[-1][ctl.save("picked.npy", np.array([1, 0, 1]))]
    quotas = mix_quotas(weights, size)
    assert all(
        abs(quota - weight / sum(weights) * size) < 1 for quota, weight in zip(quotas, weights, strict=True)
    )
    expected = np.concatenate(
        [mix_order(parts, quotas, epoch=e, shuffle=shuffle, seed=seed) for e in range(3)]
    )
    dump = ctl.dump(spec, "--epochs", 3)
    assert dump["data"].tolist() == dump["_index"].tolist() == expected.tolist()


def test_a_state_resumes_the_same_quotas_alone(ctl):
    spec, _ = make_mix(ctl, [2, 5000], [3, 1], epoch_size=100)
    whole = ctl.dump(spec, "--epochs", 2)["data"]
    ctl.dump(spec, "--epochs", 2, "--steps", 8, "--save-state", "state")
    spec, _ = make_mix(ctl, [2, 5000], [0.75, 0.25], epoch_size=100, batch_size=5)
    assert ctl.dump(spec, "--state", "state")["data"].tolist() == whole[116:].tolist()
    ctl.save("0.npy", np.array([0, 7]))
    assert "other data" in ctl.dump_fails(spec, "--state", "state")
    spec, _ = make_mix(ctl, [2, 5000], [2, 1], epoch_size=100)
    assert "weights" in ctl.dump_fails(spec, "--state", "state")


def test_parts_of_different_formats(ctl):
    write_files(ctl.folder / "d", ["a/1.jpg", "b/1.jpg"])
    write_tar(ctl.folder / "a.tar", {"0.bin": b"x", "1.bin": b"y"})
    ctl.save("labels.npy", np.array([7, 8]))
    mix = {"mix": [{"data": {"label": "labels.npy", "image": "a.tar"}}, {"data": "d"}]}
    spec = as_bytes(mix, "image")
    spec["fields"]["source"] = {"dtype": "uint8"}
    dump = ctl.dump(spec)
    assert unpadded(dump, "image") == [b"x", b"y", b"a/1.jpg", b"b/1.jpg"]
    assert (dump["label"].tolist(), dump["source"].tobytes()) == ([7, 8, 0, 1], b"\0\0\1\1")


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"weight": 1e-9}, ["data.mix[1]", "no rows"]),
        ({"weight": -1}, ["data.mix[1].weight"]),
        ({"weight": "1"}, ["data.mix[1].weight"]),
        ({"wieght": 1}, ["data.mix[1]", '"weight"']),
        ({"subset": [0, 99]}, ["data.mix[1].subset"]),
        ({"data": None}, ["data.mix[1].data"]),
        ({"data": "wide.npy"}, ["data.mix[1]", "wide.npy", "[3]", "0.npy"]),
        ({"data": "empty.npy"}, ["data.mix[1]", "no samples"]),
        ({"data": {"x": "1.npy"}}, ["data.mix[1]", "same fields"]),
        ({"data": {"source": "1.npy"}}, ["data.mix[1]", "adds itself"]),
        ({"data": {"mix": [{"data": "1.npy"}]}}, ["data.mix[1].data", "whole of"]),
    ],
)
def test_mistakes_name_the_part(ctl, second, words):
    spec, _ = make_mix(ctl, [4, 4], [1, 1])
    ctl.save("wide.npy", np.eye(3, dtype=np.int64))
    ctl.save("empty.npy", np.arange(0))
    spec["data"]["mix"][1] |= second
    assert_mentions(ctl.dump_fails(spec), *words)


def test_mistakes_in_the_whole(ctl):
    assert "every weight is 0" in ctl.dump_fails(make_mix(ctl, [4], [0])[0])
    assert "data.epoch_size" in ctl.dump_fails(make_mix(ctl, [4], [1], epoch_size=0)[0])
    assert "subset: does not apply" in ctl.dump_fails(make_mix(ctl, [4], [1], subset=[0, 2])[0])
