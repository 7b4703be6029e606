"""Tables as datasets: shards, nulls, images, bad files, and the cache of decoded pages."""

import gzip
import itertools
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import Ctl, assert_same
from pictures import encode, photo
from reference_order import Lanes, blocks_rows, sorted_steps
from reference_table import assert_delivers, assert_rows, table_leaves
from writers import assert_mentions, write_megatron

FORMATS = ["parquet", "arrow", "jsonl"]


def save(ctl, name, columns, **settings):
    """In the format that the name's extension says."""
    path, table = ctl.folder / name, pa.table(columns)
    if name.endswith("parquet"):
        pq.write_table(table, path, **settings)
    elif name.endswith("jsonl"):
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    else:
        with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(**settings)) as writer:
            writer.write_table(table, 1000)
    return path


def spec(data, *select, **more):
    return {"data": data, "batch_size": 64} | ({"select": list(select)} if select else {}) | more


def token_lists(rows, length, seed=0):
    rng = np.random.default_rng(seed)
    ends = np.cumsum([0, *rng.integers(2 * length, size=rows)], dtype=np.int32)
    return pa.ListArray.from_arrays(ends, rng.integers(5000, size=ends[-1], dtype=np.int32))


def page_cache(ctl):
    return ctl.json("status")["daemons"][0]["page_cache"]


@pytest.mark.parametrize("kind", FORMATS)
def test_shards_that_differ_in_order_or_nulls_or_are_empty_are_one_dataset(ctl, kind, device):
    required = pa.schema([pa.field("y", pa.float64(), False), pa.field("x", pa.int64(), False)])
    save(ctl, f"0.{kind}", {"x": pa.array([], pa.string())})
    save(ctl, f"1.{kind}", {"x": [1, 2], "y": [0.5, 1.5], "z": [None, None]})
    save(ctl, f"2.{kind}", pa.table({"y": [2.5], "x": [3]}, required).append_column("z", [["a"]]))
    save(ctl, f"3.{kind}", {"x": pa.array([], pa.int64()), "y": pa.array([], pa.float64())})
    got = ctl.dump(spec(f"*.{kind}", fields={"z": {"fill": "-"}}, devices=[device]))
    assert (got["x"].tolist(), got["y"].tolist(), got["z"].tobytes()) == ([1, 2, 3], [0.5, 1.5, 2.5], b"--a")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_null_is_a_bad_sample_unless_it_has_a_fill(ctl, kind):
    save(ctl, f"a.{kind}", {"n": [1, 2], "list": [[1], [2]]})
    save(ctl, f"b.{kind}", {"n": [3, None, 5], "list": [[], None, [6, None]]})
    data, unit, base = f"?.{kind}", *(("line", 1) if kind == "jsonl" else ("row", 0))
    place = f'b.{kind}: column "n", {unit} {1 + base}: is null'
    assert_mentions(ctl.dump_fails(spec(data, "n")), place, '"fill"')
    assert ctl.dump(spec(data, "n", on_error="replace"))["n"].tolist() == [1, 2, 3, 5]
    ragged = {"list": {"length": "ragged"}}
    message = ctl.dump_fails(spec(data, "list", fields=ragged, subset=[4, 5]))
    assert f'column "list", {unit} {2 + base}: holds a null' in message
    fields = {"n": {"fill": "nan", "dtype": "float32"}, "list": {"length": 2, "pad_value": 9, "fill": -1}}
    got = ctl.dump(spec(data, fields=fields))
    assert_same(got["n"], np.array([1, 2, 3, np.nan, 5], "float32"))
    assert got["list"].tolist() == [[1, 9], [2, 9], [9, 9], [9, 9], [6, -1]]
    assert_mentions(ctl.dump_fails(spec(data, "n", fields={"n": {"fill": 0.5}})), "fields.n.fill", "int64")
    packed = ctl.dump(spec({"path": data, "pack": 2}, "list", fields={"list": {"fill": -1}}))
    assert packed["list"].tolist() == [[1, 2], [6, -1]]


def test_json_lines_are_typed_by_the_whole_file(ctl):
    rows = [{"score": 1, "note": None, "odd": 1}] * 19999 + [{"score": 0.5, "note": "x", "odd": [2**64]}]
    (ctl.folder / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    (ctl.folder / "b.jsonl").write_text('{"score": 7}')
    for _ in range(2):  # The second time from the cached index.
        got = ctl.dump(spec("?.jsonl", "score", batch_size=4096))
        assert_same(got["score"], np.array([1] * 19999 + [0.5, 7]))
    assert_mentions(ctl.dump_fails(spec("a.jsonl", "note", subset=[19998, 20000])), "line 39997: is null")
    assert_mentions(ctl.dump_fails(spec("a.jsonl", "odd")), 'a.jsonl: column "odd" in line 39999', "type")
    (ctl.folder / "c.json").write_text(f'{{"n": 1, "id": {2**64}}}\n{{"n": 2, "id": 1}}')
    assert_same(ctl.dump("c.json")["n"], np.array([1, 2]))
    assert_mentions(ctl.dump_fails(spec("c.json", "id")), "line 1", "beyond int64")


def test_json_lines_that_threads_share_are_typed_and_refused_in_order(ctl):
    """Each MiB is a part. Some bring news, and a long line comes between them."""
    rows = [{"n": i, "x": 1, "odd": 1, "t": [], "pad": "." * 4000} for i in range(2000)]
    rows[300]["x"], rows[600]["odd"], rows[800]["odd"], rows[900]["pad"] = 0.5, "a", [], "." * 2**20
    rows[1700] |= {"t": [7], "late": {"k": 3}}
    lines = list(map(json.dumps, rows))
    (ctl.folder / "a.jsonl").write_text("\n".join(lines))
    fields = {"t": {"length": 1}, "late.k": {"fill": 0}}
    got = ctl.dump(spec("a.jsonl", "n", "x", *fields, fields=fields))
    assert (got["n"].tolist(), got["x"].tolist()) == (list(range(2000)), [row["x"] for row in rows])
    assert (got["t"][1700, 0], got["late.k"][1700], got["late.k"].sum()) == (7, 3, 3)
    assert_mentions(ctl.dump_fails(spec("a.jsonl", "odd")), '"odd" in line 601')
    lines[500] = lines[700] = "{"
    (ctl.folder / "b.jsonl").write_text("\n".join(lines))
    assert_mentions(ctl.fails("inspect", "b.jsonl"), "line 501 is not JSON")


def test_json_lines_may_have_one_sample(ctl):
    files = {
        "a.jsonl": '{"t": [1, 2]}\n',
        "b.jsonl": '{"t": [3, 4], "n": 0}',
        "c.json": '{"t": [5, 6], "n": 0}\n',
    }
    for name, text in (files | {"d.json": '{"version": 1, "data": [{"t": [7, 8]}]}'}).items():
        (ctl.folder / name).write_text(text)
    assert ctl.dump(spec(list(files), "t", fields={"t": {"length": 2}}))["t"].tolist() == [
        [1, 2],
        [3, 4],
        [5, 6],
    ]
    assert_mentions(ctl.dump_fails(spec("d.json")), "d.json", "one JSON object", "name it .jsonl")


def test_a_shard_of_one_row_is_told_from_a_table_by_the_other_shards(ctl):
    files = {
        "a.json": '{"t":[1,2]}\n',  # As pandas, datasets and Spark write it.
        "b.json": '{"t":[3,4]}\n{"t":[5,6]}\n',
        "c.jsonl": '{"t": [7, 8]}',
        "columns.json": '{"t":{"0":[1,2],"1":[3,4]}}',
        "lists.json": '{"t": [[1, 2], [3, 4]]}',
        "stray.json": '{"splits": ["train"]}',
        "empty.jsonl": "\n",
        "words.json": '{"t": ["a", "b"]}',
        "words.jsonl": '{"t": "c"}\n{"t": "d"}\n',
        "numbers.jsonl": '{"t": 3}\n{"t": 4}\n',
    }
    for name, text in files.items():
        (ctl.folder / name).write_text(text)
    shards = ["a.json", "b.json", "c.jsonl"]
    rows = np.arange(1, 9).reshape(4, 2).tolist()
    assert ctl.dump(spec(shards, fields={"t": {"length": 2}}))["t"].tolist() == rows
    assert ctl.dump(spec({"t": {"path": shards, "key": "t", "window": 2}}))["t"].tolist() == rows
    refused = [[name, "b.json"] for name in ("columns.json", "lists.json", "stray.json")]
    scalars = [["words.json", "words.jsonl"], ["a.json", "numbers.jsonl"]]
    for paths in *refused, *scalars, ["a.json", "c.jsonl"], ["a.json", "empty.jsonl"]:
        assert_mentions(ctl.dump_fails(spec(paths)), paths[0], "one JSON object")
    for paths in *refused, ["a.json"]:
        for options in {"key": "t"}, {"key": "t", "pack": 4}:
            assert_mentions(ctl.dump_fails(spec({"path": paths} | options)), paths[0], "one JSON object")


def test_json_lines_take_the_numbers_that_python_writes(ctl):
    floats, ids = [np.nan, 1, np.inf, -np.inf, 1e300], [2**63 - 1, -(2**63), 2**53 + 1, 0, 1]
    texts = ['NaN " NaN', "\\", "\0#NaN", "-Infinity", f" {2**64}"]
    rows = [
        {"s": s, "f": f, "list": [f, f], "id": i, "whole": 1.0, "hash": 2**64}
        for s, f, i in zip(texts, floats, ids, strict=True)
    ]
    (ctl.folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    got = ctl.dump(spec("t.jsonl", fields={"list": {"length": 2}}))
    assert_same(got["f"], np.array(floats))
    assert_same(got["list"], np.array([floats, floats]).T.copy())
    assert_same(got["id"], np.array(ids))
    assert_same(got["whole"], np.ones(5))
    assert_rows(got, "s", [text.encode() for text in texts], "uint8")
    assert "hash" not in got


def test_an_integer_is_never_rounded_to_join_floats(ctl):
    for name, values in {"a": [2**53 + 1], "b": [0.5], "c": [1, 2**53 + 1, np.nan]}.items():
        (ctl.folder / f"{name}.jsonl").write_text("\n".join(json.dumps({"id": v}) for v in values))
    assert_mentions(ctl.dump_fails(spec("c.jsonl", "id")), 'column "id" in line 3', "2^53")
    for data in ["a.jsonl", "b.jsonl"], ["b.jsonl", "a.jsonl"]:
        assert_mentions(ctl.dump_fails(spec(data)), 'column "id"', "int64", "float64")


def test_what_one_file_cannot_type_is_not_made_up(ctl):
    (ctl.folder / "a.jsonl").write_text('{"m": {"n": 1}, "tags": [null]}\n{"m": "", "tags": []}')
    (ctl.folder / "b.jsonl").write_text('{"m": {"n": 2}, "tags": ["x", null]}\n')
    message = ctl.dump_fails(spec("?.jsonl", "m.n", fields={"m.n": {"fill": 0}}))
    assert_mentions(message, 'a.jsonl: column "m.n" in line 2', "another type")
    got = ctl.dump(spec("?.jsonl", fields={"tags": {"as": "bytes", "fill": ""}}))
    assert_rows(got, "tags", [b"", b"", b"x"], "uint8")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_struct_may_be_all_null_in_one_file_but_not_a_number(ctl, kind):
    for name, values in {"a": [None], "b": [{"n": 2}], "c": [5]}.items():
        save(ctl, f"{name}.{kind}", {"m": values})
    fields = {"m.n": {"fill": -1}}
    assert ctl.dump(spec(f"[ab].{kind}", fields=fields))["m.n"].tolist() == [-1, 2]
    assert_mentions(
        ctl.dump_fails(spec(f"?.{kind}", "m.n", fields=fields)), f'c.{kind}: column "m.n" is missing'
    )


def test_a_128_bit_integer_matters_only_if_selected(ctl):
    """Only polars writes them, so the width is patched in."""
    path = save(ctl, "t.arrow", {"big": [1], "x": [0.5]})
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<?I", True, 64), struct.pack("<?I", True, 128), 1)
    )
    assert ctl.dump("t.arrow")["x"].tolist() == [0.5]
    assert_mentions(ctl.dump_fails(spec("t.arrow", "big")), 'column "big" holds 128-bit integers')


def test_arrays_must_have_the_shape_that_they_claim(ctl):
    def save_arrays(rows):
        marks = {"name": "datasets.features.features.Array2DExtensionType", "metadata": '[[2, 2], "int64"]'}
        field = pa.field(
            "x",
            pa.list_(pa.list_(pa.int64())),
            metadata={f"ARROW:extension:{k}": v for k, v in marks.items()},
        )
        save(ctl, "t.arrow", pa.table([rows], schema=pa.schema([field])))

    save_arrays([[[1, 2]], [[3, None], [5, 6]], None, [[7, 8], [9, 10]]])
    assert_mentions(ctl.dump_fails(spec("t.arrow")), "row 0: has 2 values, but its shape has 4")
    got = ctl.dump(spec("t.arrow", subset=[1, 4], fields={"x": {"fill": 0}}))
    assert got["x"].tolist() == [[[3, 0], [5, 6]], [[0, 0], [0, 0]], [[7, 8], [9, 10]]]
    save_arrays([[[1], [2, 3, 4]]])
    assert_mentions(ctl.dump_fails(spec("t.arrow")), 'column "x", row 0', "do not fit the column's shape")


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_times_must_agree_in_their_unit(ctl, kind):
    ours = {"at": pa.timestamp("ms"), "for": pa.duration("s"), "time": pa.time64("us"), "day": pa.date32()}
    theirs = {
        "at": pa.timestamp("ns"),
        "for": pa.duration("ms"),
        "time": pa.time64("ns"),
        "day": pa.time32("ms"),
    }
    files = {f"a.{kind}": ours, f"b.{kind}": theirs, "c.arrow": ours}
    for name, types in files.items():
        save(ctl, name, {column: pa.array([7], unit) for column, unit in types.items()})
    save(ctl, f"none.{kind}", dict.fromkeys(ours, [None]))
    for column, unit in ours.items():
        message = ctl.dump_fails(spec([f"a.{kind}", f"b.{kind}"], column))
        assert_mentions(message, f"in {theirs[column].unit}, but", f"in {getattr(unit, 'unit', 'days')};")
    got = ctl.dump(spec([f"none.{kind}", f"a.{kind}", "c.arrow"], fields=dict.fromkeys(ours, {"fill": 0})))
    assert [got[column].tolist() for column in ours] == [[0, 7, 7]] * 4


def assert_blocks(ctl, name, sizes):
    """Orders depend on these sizes, so they must never change."""
    blocks = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    got = ctl.dump(spec(name, "n", shuffle="blocks", lanes=2))["n"].tolist()
    assert got == sorted_steps(blocks_rows(Lanes(blocks, 2)), 64)


def test_golden_blocks_of_large_row_groups(ctl):
    """The footer claims the sizes, of a column that is not read."""
    pages, groups, limit = b"PAR1", [], 128 << 20
    for first, size in zip(range(0, 404, 101), [limit, limit + 1, 160 << 20, (160 << 20) + 1], strict=True):
        body = np.arange(first, first + 101, dtype="<i4").tobytes()
        chunks = [thrift((3, thrift((5, 101), (6, part), (9, len(pages))))) for part in (500, size - 500)]
        groups.append(thrift((1, chunks), (3, 101)))
        pages += thrift((1, 0), (2, len(body)), (3, len(body)), (5, thrift((1, 101)))) + body
    schema = [thrift((4, "schema"), (5, 2)), thrift((1, 1), (4, "n")), thrift((1, 1), (4, "large"))]
    footer = thrift((2, schema), (4, groups))
    (ctl.folder / "t.parquet").write_bytes(pages + footer + struct.pack("<I", len(footer)) + b"PAR1")
    assert_blocks(ctl, "t.parquet", [101, *[21, 21, 21, 21, 17] * 2, 17, 17, 17, 17, 17, 16])


def test_golden_blocks_of_a_large_record_batch(ctl):
    large = np.zeros(101 * 1_330_000, np.uint8)
    table = pa.table({"n": range(101), "large": pa.FixedSizeListArray.from_arrays(large, 1_330_000)})
    save(ctl, "packed.arrow", table, compression="lz4")
    assert_blocks(ctl, "packed.arrow", [101])
    path = save(ctl, "t.arrow", table)
    assert_blocks(ctl, "t.arrow", [21, 21, 21, 21, 17])
    path.unlink()


def test_golden_blocks_of_json_lines(ctl):
    """Runs have 33 lines and blocks 128 runs, until a long row of blank lines joins the line after it."""
    lines = [f'{{"n": {n}}}'.ljust(999) + "\n" for n in range(9000)]
    lines[8000] = (" " * 999 + "\n") * 2000 + lines[8000]
    (ctl.folder / "t.jsonl").write_text("".join(lines))
    assert_blocks(ctl, "t.jsonl", [4224, 3777, 999])


def test_columns_that_disagree_matter_only_if_selected(ctl):
    save(ctl, "a.parquet", {"x": [1], "id": [1], "price": pa.array([1]).cast(pa.decimal128(20)), "a": [1]})
    save(ctl, "b.parquet", {"x": [2], "id": ["two"]})
    assert ctl.dump(spec("?.parquet", "x"))["x"].tolist() == [1, 2]
    assert set(ctl.dump("a.parquet")) == {"x", "id", "a", "_index"}
    message = ctl.dump_fails(spec("?.parquet"))
    assert_mentions(message, 'b.parquet: column "id" holds text', "a.parquet it holds int64")
    assert_mentions(ctl.dump_fails(spec("?.parquet", "a")), 'b.parquet: column "a" is missing')
    assert_mentions(ctl.dump_fails(spec("a.parquet", "price")), 'column "price" holds decimals')
    assert_mentions(ctl.fails("inspect", {"path": "a.parquet", "key": "y"}), 'no column "y"', '"price"')


def test_a_mix_of_tables_and_tokens(ctl):
    save(ctl, "a.parquet", {"t": pa.array([[1, 2], [3]], pa.list_(pa.int32())), "source": ["web", "web"]})
    save(ctl, "b.jsonl", {"repo": ["r"], "t": [[2**40]], "source": ["code"]})
    write_megatron(ctl.folder / "c", [[[4, 5, 6]]])
    fields = {"t": {"length": "ragged"}}
    mix = {"mix": {"a": {"data": "a.parquet", "weight": 2}, "b": {"data": "b.jsonl", "weight": 1}}}
    got = ctl.dump(spec(mix, "t", "t_offsets", "source", "data.source", fields=fields))
    rows, names = [[1, 2], [3], [2**40]], [b"web", b"web", b"code"]
    assert sorted(got["_index"]) == [0, 1, 2]
    assert_rows(got, "t", [rows[i] for i in got["_index"]], "int64")
    assert_rows(got, "data.source", [names[i] for i in got["_index"]], "uint8")
    parts = [
        {"data": {"t": {"path": "a.parquet", "key": "t"}}, "weight": 2},
        {"data": {"t": "c"}, "weight": 1},
    ]
    got = ctl.dump(spec({"mix": parts}, fields=fields))
    assert_rows(got, "t", [[[1, 2], [3], [4, 5, 6]][i] for i in got["_index"]], "int32")


@pytest.mark.parametrize(
    ("name", "settings", "in_place"),
    [
        ("t.parquet", {"compression": "none"}, True),
        ("t.parquet", {"compression": "none", "use_dictionary": False, "data_page_version": "1.0"}, True),
        ("t.parquet", {"compression": "none", "dictionary_pagesize_limit": 1, "write_batch_size": 3}, True),
        ("t.parquet", {"compression": "none", "use_dictionary": False, "write_page_checksum": True}, True),
        ("t.parquet", {"compression": "snappy"}, False),
        ("t.arrow", {}, True),
    ],
)
def test_images_decode_as_their_files_do(ctl, name, settings, in_place):
    files = [encode(photo(seed, 160, 120), "PNG") for seed in range(8)]
    for number, data in enumerate(files):
        (ctl.folder / f"{number}.png").write_bytes(data)
    images = [{"bytes": data, "path": None} for data in files]
    save(ctl, name, {"image": [*images[:4], None, *images[4:]]}, **settings)
    fields = {"image": {"image": {"size": 16}}}
    before = page_cache(ctl)["decoded_bytes"]
    got = ctl.dump(spec(name, fields=fields, on_error="replace"))
    assert (page_cache(ctl)["decoded_bytes"] - before < sum(map(len, files)) / 4) == in_place
    assert_same(got["image"], ctl.dump(spec("*.png", fields=fields))["image"])
    assert ctl.dump(spec(name, "image.bytes", subset=[5, 6]))["image.bytes"].tobytes() == files[4]
    assert_mentions(ctl.dump_fails(spec(name, fields=fields)), 'column "image", row 4', "only a path")


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_row_group_of_many_pages(ctl, version):
    """It is too large to be decoded as one."""
    lists = token_lists(3000, 800)
    save(ctl, "t.parquet", {"t": lists}, data_page_version=version, data_page_size=50_000)
    got = ctl.dump(spec("t.parquet", fields={"t": {"length": "ragged"}}))
    assert_same(got["t"], lists.values.to_numpy())
    assert got["t_offsets"].tolist() == lists.offsets.to_pylist()


def thrift(*fields):
    """A struct in the compact protocol, from numbered integers, strings, structs and lists of structs."""

    def varint(number):
        return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])

    out, last = b"", 0
    for number, value in fields:
        if isinstance(value, int):
            kind, data = 6, varint(2 * value)
        elif isinstance(value, str):
            kind, data = 8, varint(len(value)) + value.encode()
        elif isinstance(value, list):
            kind, data = 9, bytes([len(value) << 4 | 12]) + b"".join(value)
        else:
            kind, data = 12, value
        out, last = out + bytes([number - last << 4 | kind]) + data, number
    return out + b"\0"


def test_rows_that_run_from_one_page_into_the_next(ctl):
    """As older writers left them. No page but the first starts with a row, and one row spans several."""
    lengths = [7, 90_000, *[13] * 160_000, 1]
    starts = np.cumsum([0, *lengths])
    values = np.arange(starts[-1], dtype="<i4")
    levels = np.ones(len(values), np.uint8)
    levels[starts[:-1]] = 0
    pages = b""
    for first in range(0, len(values), step := 13 * 2000):
        count = len(levels[first : first + step])
        packed = np.packbits(levels[first : first + step], bitorder="little").tobytes()
        repetitions = thrift((1, len(packed)))[1:-1]
        repetitions = bytes([repetitions[0] | 1]) + repetitions[1:] + packed
        parts = [repetitions, thrift((1, count))[1:-1] + b"\1"]
        body = b"".join(struct.pack("<I", len(part)) + part for part in parts)
        body += values[first : first + step].tobytes()
        header = thrift((1, count), (2, 0), (3, 3), (4, 3))
        pages += thrift((1, 0), (2, len(body)), (3, len(body)), (5, header)) + body
    meta = thrift((1, 1), (4, 0), (5, len(values)), (6, len(pages)), (7, len(pages)), (9, 4))
    schema = [thrift((4, "schema"), (5, 1)), thrift((1, 1), (3, 2), (4, "t"))]
    footer = thrift((2, schema), (4, [thrift((1, [thrift((3, meta))]), (3, len(lengths)))]))
    (ctl.folder / "t.parquet").write_bytes(
        b"PAR1" + pages + footer + struct.pack("<I", len(footer)) + b"PAR1"
    )
    before = page_cache(ctl)["decoded_pages"]
    got = ctl.dump(spec("t.parquet", fields={"t": {"length": "ragged"}}, batch_size=4096))
    assert page_cache(ctl)["decoded_pages"] - before > 3
    assert_same(got["t"], values)
    assert_same(got["t_offsets"], starts)


def test_arrow_dictionaries_that_grow_or_are_replaced(ctl):
    batches = [
        pa.record_batch({"d": pa.DictionaryArray.from_arrays(pa.array(indices, pa.int8()), words)})
        for indices, words in [([1, 0], ["a", "b"]), ([2, None, 0], ["a", "b", "c"]), ([0], ["z"])]
    ]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with pa.ipc.new_stream(ctl.folder / "t", batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write(batch)
    assert_delivers(ctl, "t", table_leaves(pa.Table.from_batches(batches)))


def test_a_large_record_batch_is_read_in_parts(ctl):
    rows = np.arange(70_003)
    table = pa.table(
        {"n": pa.array(rows, mask=rows % 7 == 0), "b": rows % 3 == 0, "t": token_lists(70_003, 1)}
    )
    with pa.ipc.new_file(ctl.folder / "t", table.schema) as writer:
        writer.write_table(table)
    got = ctl.dump(spec("t", fields={"n": {"fill": -1}, "t": {"length": "ragged"}}, batch_size=4096))
    assert_same(got["n"], np.where(rows % 7, rows, -1))
    assert_same(got["b"], rows % 3 == 0)
    assert_same(got["t"], table["t"].chunk(0).values.to_numpy())


def test_a_saved_folder_goes_by_its_state(ctl):
    (ctl.folder / "d/train").mkdir(parents=True)
    for name, values in {"a": [3], "b": [1, 2], "cache-0": [9]}.items():
        save(ctl, f"d/train/{name}.arrow", {"x": values})
    state = {"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}
    (ctl.folder / "d/train/state.json").write_text(json.dumps(state))
    (ctl.folder / "d/train/dataset_info.json").write_text("{}")
    (ctl.folder / "d/dataset_dict.json").write_text('{"splits": ["train"]}')
    assert ctl.dump("d/train")["x"].tolist() == [1, 2, 3]
    assert_mentions(ctl.fails("inspect", "d"), "splits", "d/train")
    for pattern in "d/*", "d/train/*":
        assert_mentions(ctl.fails("inspect", pattern), "name a split's folder", "d/train")
    state["_indices_data_files"] = [{"filename": "indices.arrow"}]
    (ctl.folder / "d/train/state.json").write_text(json.dumps(state))
    assert_mentions(ctl.fails("inspect", "d/train"), "d/train", "flatten_indices")


def test_inspect_shows_columns_and_their_lengths(ctl):
    columns = {"t": [[0] * n for n in range(101)], "s": ["ab"] * 101, "deep": [[[["a"]]]] * 101}
    save(ctl, "t.parquet", columns)
    lengths = {"rows": 101, "min": 0, "median": 50, "p99": 99, "max": 100, "mean": 50}
    assert ctl.json("inspect", "t.parquet")["fields"][0]["lengths"] == lengths
    words = ["t: int64 [?], parquet", "0 to 100, median 50", "s: text", "deep: cannot be delivered"]
    assert_mentions(ctl.run("inspect", "t.parquet").stdout, *words)


def test_files_that_are_cut_off_or_encrypted(ctl):
    whole = save(ctl, "t.parquet", {"x": range(100)}).read_bytes()
    stream = save(ctl, "t.arrow", {"x": range(100)}).read_bytes()
    lines = b'{"x": 1}\n' * 1000
    for name, data, words in [
        ("cut.parquet", whole[:-9], ["truncated"]),
        ("magic.parquet", b"PAR1", ["truncated"]),
        ("secret.parquet", b"PARE" + whole[4:-4] + b"PARE", ["encrypted"]),
        ("footer.parquet", whole[:-8] + struct.pack("<I", 9) + b"PAR1", ["footer is damaged"]),
        ("cut.arrow", stream[:-100], ["truncated"]),
        ("two.arrow", stream * 2, ["after the end"]),
        ("cut.feather", b"ARROW1\0\0" + stream, ["truncated"]),
        ("cut.jsonl", lines + b'\n{"x": ', ["line 1002 is not JSON"]),
        ("nan.jsonl", b'{"x": NaN, "y": nan}', ["line 1 is not JSON"]),
        ("half.jsonl", json.dumps({"x": "\ud83d"}).encode(), ["line 1 is not JSON", "Unicode"]),
        ("text.jsonl", b"hello\n", ["line 1 is not JSON"]),
        ("cut.jsonl.gz", gzip.compress(lines)[:-12], ["truncated"]),
        ("cut.jsonl.zst", pa.compress(lines, "zstd", asbytes=True)[:-2], ["truncated"]),
        (
            "long.jsonl.zst",
            pa.compress(lines + b" " * (65 << 20), "zstd", asbytes=True),
            ["line 1001", "64", "lines=True"],
        ),
    ]:
        (ctl.folder / name).write_bytes(data)
        assert_mentions(ctl.fails("inspect", {"path": name}), name, *words)
    with (ctl.folder / "huge.parquet").open("wb") as file:
        file.write(b"PAR1")
        file.seek(1 << 30)
        file.write(struct.pack("<I", 1 << 29) + b"PAR1")
    assert_mentions(ctl.fails("inspect", "huge.parquet"), "footer", "limit is 256")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"write_page_checksum": True, "compression": "none"}, "checksum"),
        ({"compression": "gzip"}, "decompressed"),
    ],
)
def test_a_damaged_page_harms_only_its_rows(ctl, settings, cause):
    columns = {"x": range(300), "y": range(300)}
    path = save(ctl, "t.parquet", columns, row_group_size=100, use_dictionary=False, **settings)
    chunk = pq.ParquetFile(path).metadata.row_group(1).column(0)
    data = bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size - 20] ^= 0xFF
    path.write_bytes(data)
    assert_mentions(ctl.dump_fails(spec("t.parquet")), 't.parquet: column "x", row 100', cause)
    assert ctl.dump(spec("t.parquet", "y"))["y"].tolist() == [*range(300)]
    assert ctl.dump(spec("t.parquet", on_error="replace"))["x"].tolist() == [*range(100), *range(200, 300)]


def test_blocks_decode_each_page_once_and_a_full_shuffle_warns(start_daemon, tmp_path):
    ctl = Ctl(tmp_path, start_daemon(config={"host_budget_bytes": "6 MiB"}))
    lists = token_lists(20_000, 400)
    save(ctl, "t.parquet", {"t": lists, "unread": lists}, row_group_size=50)
    documents, stored_bytes = lists.to_numpy(zero_copy_only=False), 4 * len(lists.values)
    ragged = spec(
        "t.parquet", "t", "t_offsets", fields={"t": {"length": "ragged"}}, batch_size=16, prefetch=2
    )
    with ctl.consumer(ragged | {"shuffle": "blocks", "lanes": 2}):
        for _ in range(3):
            cache = page_cache(ctl)
            assert 0 < cache["used_bytes"] <= cache["limit_bytes"] < stored_bytes / 10
    before = page_cache(ctl)["decoded_pages"]
    got = ctl.dump(ragged | {"shuffle": "blocks", "lanes": 2})
    assert_same(got["t"], np.concatenate(documents[got["_index"]]))
    pages = 2 * 20_000 // 50  # Each row group has a dictionary too.
    decoded = page_cache(ctl)["decoded_pages"]
    assert pages <= decoded <= before + 1.1 * pages  # The first stream's pages may still be cached.
    result = ctl.run("dump", ragged | {"shuffle": True}, "--out", "out", "--steps", 20)
    assert_mentions(result.stderr, '"shuffle": "blocks"', "page cache")
    assert_same(
        np.load(tmp_path / "out/t.npy"), np.concatenate(documents[np.load(tmp_path / "out/_index.npy")])
    )


@pytest.mark.parametrize("kind", FORMATS)
def test_packs_skip_empty_shards_and_other_columns(ctl, kind):
    lists = pa.list_(pa.int64())
    save(ctl, f"0.{kind}", {"t": pa.array([], lists)})
    save(ctl, f"1.{kind}", {"text": ["a", "b"], "t": [[1], [2]], "other": [[0.5], []]})
    save(ctl, f"2.{kind}", {"t": [[3, 4]], "text": ["c"]})
    for option in "pack", "window":
        assert ctl.dump(spec({"path": f"?.{kind}", option: 2}, "t"))["t"].tolist() == [[1, 2], [3, 4]]


def test_check_lists_the_nulls(ctl):
    save(ctl, "t.parquet", {"n": [1, None, 3, None]})
    out = ctl.run("check", "t.parquet", status=1).stdout
    assert_mentions(out, 'column "n", row 1', 'column "n", row 3')
