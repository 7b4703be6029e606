"""Epochs, position, state and ranks."""

import itertools
import json
import pickle
import random
import warnings

import loaderd
import numpy as np
import pytest
from loader_helpers import numbers, order, seen
from reference_order import epoch_steps


def test_each_for_is_one_epoch_and_iter_changes_nothing():
    loader = numbers(batch_size=8, shuffle=True, seed=3)
    for epoch in range(3):
        iter(loader)
        assert (loader.epoch, len(loader)) == (epoch, 13)
        batches = list(loader)
        assert seen(batches) == order(epoch, seed=3)
        assert [(batch.epoch, batch.step) for batch in batches] == [(epoch, step) for step in range(13)]


@pytest.mark.parametrize("taken", [1, 10])
def test_after_a_break_the_next_for_starts_the_next_epoch(taken):
    loader = numbers(batch_size=10, shuffle=True)
    assert seen(itertools.islice(loader, taken)) == order(0)[: 10 * taken]
    assert seen(loader) == order(1)


@pytest.mark.parametrize("tail", ["keep", "pad", "uneven", "drop"])
def test_batches_describe_their_rows(tail):
    for rank in range(2):
        loader = numbers(17, batch_size=4, rank=rank, world=2, tail=tail, shuffle=True)
        steps = epoch_steps(order(0, 17), global_batch_size=8, rank=rank, world=2, tail=tail)
        for batch, step in zip(list(loader), steps, strict=True):
            ((indices, valid),) = step.slices
            assert batch[0].tolist() == batch.indices.tolist() == indices.tolist()
            assert batch.valid.tolist() == valid.tolist()
            assert (batch.num_valid, batch.global_num_valid) == (valid.sum(), step.global_valid)


@pytest.mark.parametrize("inside", [True, False])
def test_state_saved_on_the_last_step_resumes_with_the_whole_next_epoch(inside):
    loader = numbers(batch_size=8, shuffle=True)
    states = [loader.state_dict() for _ in loader]
    resumed = numbers(batch_size=8, shuffle=True)
    resumed.load_state_dict(states[-1] if inside else loader.state_dict())
    resumed.set_epoch(1)
    assert seen(resumed) == order(1)


@pytest.mark.parametrize(("world", "batch_size"), [(3, 7), (8, 2)])
def test_state_resumes_on_other_ranks_and_batch_sizes(world, batch_size):
    first = numbers(batch_size=3, shuffle=True, rank=1, world=4)
    list(itertools.islice(first, 3))
    state = json.loads(json.dumps(first.state_dict()))
    ranks = [
        numbers(batch_size=batch_size, shuffle=True, rank=r, world=world, state=state) for r in range(world)
    ]
    for loader in ranks:
        loader.sampler.set_epoch(0)
    assert seen(itertools.chain.from_iterable(zip(*ranks, strict=True))) == order(0)[36:]


def test_refused_state_changes_nothing():
    loader = numbers(batch_size=10, shuffle=True)
    batches = iter(loader)
    next(batches)
    good = loader.state_dict()
    for state, cause in [
        (numbers(batch_size=10, shuffle=True, seed=1).state_dict(), "seed"),
        (numbers(99, batch_size=10, shuffle=True).state_dict(), "other data"),
        (good | {"position": 101}, "101"),
        (good | {"position": "1"}, "position"),
        ({}, "format"),
    ]:
        with pytest.raises(ValueError, match=cause):
            loader.load_state_dict(state)
    assert seen(batches) == order(0)[10:]


@pytest.mark.parametrize("copy", [True, False])
def test_any_sequence_of_calls_follows_the_model(copy):
    rng = random.Random(5)
    loader = numbers(20, batch_size=6, shuffle=True, copy=copy, prefetch=1)
    epoch, position, midway = 0, 0, False
    for _ in range(300):
        call, target = rng.choice(["for", "steps", "peek", "set_epoch", "seek", "load"]), rng.randrange(3)
        if call == "peek":
            assert seen([loader.peek()]) == order(epoch, 20)[position : position + 6]
        elif call == "set_epoch":
            loader.set_epoch(target)
            epoch, position, midway = target, position * (target == epoch and not midway), False
        elif call == "seek":
            epoch, position, midway = target, rng.randrange(20), False
            loader.seek(epoch, position)
        elif call == "load":
            loader.load_state_dict(loader.state_dict())
            midway = False
        else:
            if call == "for" and midway:
                epoch, position = epoch + 1, 0
            for batch in itertools.islice(loader if call == "for" else loader.steps(), rng.randint(1, 5)):
                assert seen([batch]) == order(epoch, 20)[position : position + 6]
                midway = position + 6 < 20
                epoch, position = (epoch, position + 6) if midway else (epoch + 1, 0)
        state = loader.state_dict()
        assert (state["epoch"], state["position"]) == (epoch, position)


def test_peek_inside_a_loop_leaves_it_alone():
    loader = numbers(batch_size=30, shuffle=True, copy=False, prefetch=1)
    got = []
    for (values,) in loader:
        loader.peek()
        got += values.tolist()
    assert (got, seen(loader)) == (order(0), order(1))


def test_position_in_a_dropped_tail_leaves_an_empty_epoch():
    loader = numbers(batch_size=30, shuffle=True, tail="drop")
    loader.seek(0, 95)
    assert seen([loader.peek()]) == order(1)[:30]
    assert (seen(loader), seen(loader)) == ([], order(1)[:90])


def test_overtaken_loop_is_an_error():
    loader = numbers(batch_size=10)
    with pytest.raises(RuntimeError, match="another loop"):
        list(zip(loader, loader, strict=True))


def test_abandoning_a_shuffled_epoch_on_several_ranks_warns_once():
    loader = numbers(batch_size=5, shuffle=True, rank=0, world=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for epoch in range(2):
            loader.set_epoch(epoch)
            next(iter(loader))
        assert not caught
        for _ in range(2):
            next(iter(loader))
    assert [("set_epoch" in str(warning.message), warning.filename) for warning in caught] == [
        (True, __file__)
    ]


def test_ranks_with_different_seeds_get_the_daemons_warning(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(20))
    keywords = {"batch_size": 2, "shuffle": True, "world": 2, "framework": "numpy"}
    with loaderd.Loader(tmp_path / "x.npy", rank=0, seed=1, **keywords) as first:
        len(first)
        with pytest.warns(UserWarning, match="seed"):
            len(loaderd.Loader(tmp_path / "x.npy", rank=1, seed=2, **keywords))


def test_ranks_are_resolved_once_at_first_use(monkeypatch):
    loader = pickle.loads(pickle.dumps(numbers(8, batch_size=2)))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert seen(loader) == [2, 3, 6, 7]
    monkeypatch.setenv("RANK", "0")
    assert seen(loader) == [2, 3, 6, 7]
    assert seen(numbers(8, batch_size=2, rank=0, world=1)) == list(range(8))


@pytest.mark.parametrize("name", ["SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE"])
def test_a_mere_hint_of_several_tasks_is_an_error(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert len(numbers(batch_size=10)) == 10
    monkeypatch.setenv(name, "4")
    with pytest.raises(ValueError, match=f"{name} is .*rank= and world="):
        len(numbers(batch_size=10))


def test_batch_whose_copy_fails_comes_again(monkeypatch):
    batches = iter(numbers(batch_size=10))
    first = next(batches)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("loaderd._numpy.convert", lambda *_: 1 / 0)
        next(batches)
    assert seen([first, *batches]) == list(range(100))
