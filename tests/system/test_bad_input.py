"""Bad input gets one message that names it, with exit status 1, and the daemon serves on."""

import os

import numpy as np
import pytest
from harness import Ctl, assert_same, save_sparse

GOOD = {"data": "x.npy", "batch_size": 4}


@pytest.fixture(autouse=True)
def good_stream_still_works(ctl):
    array = ctl.save("x.npy", np.arange(20))
    yield
    ctl.save("after.npy", array)
    assert_same(ctl.dump(GOOD | {"data": "after.npy"})["data"], array)


def check_message(message, *words):
    for word in words:
        assert word in message
    assert "; " in message, "no remedy"


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros(4, [("a", "i4"), ("b", "f4")]), "structured"),
        (np.array(["one", "two"]), "string"),
        (np.array([b"one", b"two"]), "string"),
        (np.array(5), "0-d"),
        (np.zeros(4, "datetime64[s]"), "date"),
    ],
)
def test_unusable_array(ctl, array, cause):
    ctl.save("bad.npy", array)
    check_message(ctl.dump_fails(GOOD | {"data": "bad.npy"}), "bad.npy", cause)
    check_message(ctl.fails("inspect", "bad.npy"), "bad.npy", cause)


def test_a_pickle_is_never_unpickled(ctl, tmp_path):
    class Telltale:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    ctl.save("bad.npy", np.array([Telltale()]))
    check_message(ctl.dump_fails(GOOD | {"data": "bad.npy"}), "bad.npy", "pickle")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("size", [0, 3, 9, 60, 128, 287])
def test_truncated_file(ctl, tmp_path, size):
    os.truncate(tmp_path / "x.npy", size)
    check_message(ctl.dump_fails(GOOD), "x.npy")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": {"image": "x.npy", "label": "short.npy"}}, ["image", "label", "20", "19"]),
        ({"data": ["x.npy", "wide.npy"]}, ["wide.npy"]),
        ({"data": "none-*.npy"}, ["none-*.npy", "match"]),
        ({"data": "missing.npy"}, ["missing.npy"]),
        ({"devices": ["cpu"] * 3}, ["batch_size", "divide"]),
        (
            {"batch_size": None, "global_batch_size": 4, "rank": 0, "world": 3},
            ["global_batch_size", "divide"],
        ),
        ({"batch_size": 0}, ["batch_size"]),
        ({"batch_size": 32, "tail": "drop"}, ["drop"]),
        ({"shufle": True}, ["shufle", "shuffle"]),
        ({"fields": {"data": {"dtpe": "int32"}}}, ["dtpe", "dtype"]),
        ({"select": ["dta"]}, ["select", "dta"]),
        ({"subset": [0, 21]}, ["subset", "20"]),
        ({"rank": 2, "world": 2}, ["rank"]),
        ({"data": "wide.npy", "fields": {"data": {"dtype": "uint8"}}}, ["uint8", "256"]),
        pytest.param({"devices": ["cuda:63"]}, ["cuda:63"], marks=pytest.mark.gpu),
    ],
)
def test_bad_spec(ctl, change, words):
    ctl.save("short.npy", np.arange(19))
    ctl.save("wide.npy", np.arange(257, dtype=np.int32).reshape(-1, 1))
    check_message(ctl.dump_fails(GOOD | change), *words)


def test_a_spec_without_data_is_not_taken_for_a_source(ctl):
    check_message(ctl.fails("inspect", {"dta": "x.npy", "shuffle": True}), '"dta"', '"data"')


def test_a_machine_without_gpus_is_no_fallback(ctl):
    ctl.env["CUDA_VISIBLE_DEVICES"] = ""
    check_message(ctl.dump_fails(GOOD, "--device", "cuda:0"), "cuda:0", "no GPU")


@pytest.mark.parametrize(
    ("change", "word"),
    [({"data": "other.npy"}, "data"), ({"seed": 2}, "seed"), ({"shuffle": False}, "shuffle")],
)
def test_state_from_another_stream(ctl, change, word):
    ctl.save("other.npy", np.arange(20) + 1)
    spec = GOOD | {"shuffle": True, "seed": 1}
    ctl.dump(spec, "--steps", 1, "--save-state", "state.json")
    check_message(ctl.dump_fails(spec | change, "--state", "state.json"), "state", word)


@pytest.mark.parametrize("text", ["", "null", '{"format": 1', '{"epoch": 1}'])
def test_damaged_state(ctl, tmp_path, text):
    (tmp_path / "state.json").write_text(text)
    check_message(ctl.dump_fails(GOOD, "--state", "state.json"), "state")


def test_json_error_gives_file_line_and_column(ctl, tmp_path):
    (tmp_path / "spec.json").write_bytes(b'{\r\n  "data": "x.npy"\r\n  "batch_size": 4\r\n}')
    check_message(ctl.dump_fails("spec.json"), "spec.json", "line 3", "column")
    check_message(ctl.dump_fails("missing.json"), "missing.json", "No such file")


def test_batches_beyond_the_budget_are_refused_at_open(tmp_path, start_daemon):
    ctl = Ctl(tmp_path, start_daemon(config={"host_budget_bytes": 48 << 20}))
    save_sparse(tmp_path / "big.npy", (128, 1 << 20))
    message = ctl.dump_fails({"data": "big.npy", "batch_size": 128})
    check_message(message, "48", "budget")
    assert message.count("MiB") >= 2
    assert ctl.dump({"data": "big.npy", "batch_size": 2}, "--steps", 1)["data"].shape == (2, 1 << 20)


def test_a_rewritten_file_fails_its_stream_and_its_state(ctl):
    ctl.dump(GOOD, "--steps", 1, "--save-state", "state.json")
    with ctl.consumer(GOOD) as old:
        new = np.load(ctl.folder / "x.npy")[::-1]
        with (ctl.folder / "x.npy").open("r+b") as file:
            np.save(file, new)
        assert_same(ctl.dump(GOOD)["data"], new)
        check_message(old.communicate(timeout=60)[1], "x.npy", "changed")
        assert old.returncode == 1
    check_message(ctl.dump_fails(GOOD, "--state", "state.json"), "state", "data")
