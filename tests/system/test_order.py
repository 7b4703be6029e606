"""Ranks, shards, tails, epochs and resuming, through the whole pipeline."""

import json
import random

import numpy as np
import pytest
from harness import assert_same, gpu, load_dump, random_array
from reference_order import epoch_order, epoch_steps


def rank_indices(order, **layout):
    steps = [step.valid_indices for step in epoch_steps(order, **layout)]
    return np.concatenate([np.zeros(0, np.int64), *steps])


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_match_the_reference(ctl, device, seed):
    draw = random.Random(seed)
    world, slices, replicas = draw.randint(1, 4), draw.randint(1, 3), draw.randint(1, 2)
    rows = world * slices * draw.randint(1, 5)
    array = ctl.save("x.npy", random_array(seed, (rows + draw.randint(0, 70), draw.randint(1, 99)), "int16"))
    layout = {"global_batch_size": rows, "rank": draw.randrange(world), "world": world}
    layout["tail"] = ["keep", "pad", "uneven", "drop"][seed % 4]
    devices = [["cpu" if device == "cpu" else gpu(s + r) for r in range(replicas)] for s in range(slices)]
    spec = {"data": "x.npy", "shuffle": True, "seed": seed, "devices": devices} | layout
    got = ctl.dump(spec, "--epochs", 3)
    orders = [epoch_order(len(array), epoch=epoch, shuffle=True, seed=seed) for epoch in range(3)]
    expected = np.concatenate([rank_indices(order, slices=slices, **layout) for order in orders])
    assert_same(got["_index"], expected)
    assert_same(got["data"], array[expected])


@pytest.mark.parametrize(("tail", "steps"), [("keep", 2), ("pad", 2), ("uneven", 2), ("drop", 1)])
def test_every_rank_takes_the_same_number_of_steps(ctl, tmp_path, tail, steps):
    ctl.save("x.npy", np.arange(10))
    seen = []
    for rank in range(4):
        spec = {"data": "x.npy", "batch_size": 2, "tail": tail, "rank": rank, "world": 4}
        assert f"from {steps} step" in ctl.run("dump", spec, "--out", rank).stdout
        seen += list(load_dump(tmp_path / str(rank))["data"])
    assert sorted(seen) == list(range(8 if tail == "drop" else 10))


@pytest.mark.parametrize("tail", ["keep", "pad"])
def test_filler_is_never_valid(ctl, tail):
    ctl.save("x.npy", np.arange(21))
    spec = {"data": "x.npy", "batch_size": 4, "tail": tail, "world": 2}
    for steps, valid in [(1, 8), (2, 16), (3, 21)]:
        ranks = [ctl.dump(spec, "--rank", rank, "--steps", steps)["data"] for rank in range(2)]
        assert_same(np.sort(np.concatenate(ranks)), np.arange(valid))


def test_epochs_differ_ranks_never_overlap_and_runs_repeat(ctl):
    ctl.save("x.npy", np.arange(40))
    spec = {"data": "x.npy", "batch_size": 5, "shuffle": True, "world": 2}
    first, second = (
        np.hstack([ctl.dump(spec, "--rank", rank, "--epochs", 3)["data"].reshape(3, 20) for rank in range(2)])
        for _ in range(2)
    )
    assert_same(first, second)
    assert len({tuple(epoch) for epoch in first}) == 3
    assert (np.sort(first) == np.arange(40)).all()


@pytest.mark.parametrize(("world", "batch_size"), [(3, 7), (8, 2), (1, 100)])
def test_state_resumes_under_other_batch_and_world_sizes(ctl, tmp_path, world, batch_size):
    ctl.save("x.npy", np.arange(100))
    spec = {"data": "x.npy", "batch_size": 3, "shuffle": True, "seed": 5}
    for rank in range(4):
        ctl.dump(spec, "--rank", rank, "--world", 4, "--steps", 3, "--save-state", f"{rank}.json")
    assert len({(tmp_path / f"{rank}.json").read_text() for rank in range(4)}) == 1
    rest = epoch_order(100, shuffle=True, seed=5)[36:]
    for rank in range(world):
        layout = {"global_batch_size": world * batch_size, "rank": rank, "world": world}
        got = ctl.dump(spec | {"batch_size": None} | layout, "--state", "0.json")
        assert_same(got["data"], rank_indices(rest, **layout))


@pytest.mark.parametrize("limit", [("--steps", 3), ("--epochs", 1)])
@pytest.mark.parametrize(("tail", "samples", "rows"), [("keep", 10, 10), ("drop", 14, 12)])
def test_a_finished_epoch_resumes_as_the_whole_next_one(ctl, tmp_path, limit, tail, samples, rows):
    ctl.save("x.npy", np.arange(samples))
    spec = {"data": "x.npy", "batch_size": 4, "shuffle": True, "tail": tail}
    ctl.dump(spec, *limit, "--save-state", "state.json")
    state = json.loads((tmp_path / "state.json").read_text())
    assert (state["epoch"], state["position"]) == (1, 0)
    assert_same(ctl.dump(spec | {"state": state})["data"], epoch_order(samples, epoch=1, shuffle=True)[:rows])


def test_a_moved_dataset_resumes(ctl, tmp_path):
    ctl.save("x.npy", np.arange(10))
    ctl.dump({"data": "x.npy", "batch_size": 4}, "--steps", 1, "--save-state", "state.json")
    (tmp_path / "x.npy").rename(tmp_path / "y.npy")
    got = ctl.dump({"data": "y.npy", "batch_size": 4}, "--state", "state.json", "--save-state", "state.json")
    assert_same(got["data"], np.arange(4, 10))
    assert json.loads((tmp_path / "state.json").read_text())["epoch"] == 1
