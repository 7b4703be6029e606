"""The image option "decoder", and the kernel that converts batches. The CPU's rows are the reference, and
test_images.py compares those with Pillow's."""

import functools
import io
import os
import random
import select
import signal
import tarfile
import threading
from pathlib import Path

import driver_framework
import loaderd
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import REAL_GPU, Ctl, Daemon, gpu, wait_for
from loader_helpers import ON_GPU, host
from loaderd import _gpu, _loader, _numpy
from pictures import class_folder, encode, photo
from PIL import Image
from reference_image import expected_row
from reference_order import row_key
from writers import write_tar

pytestmark = [pytest.mark.plain, pytest.mark.gpu]
SIMULATED = pytest.mark.skipif(REAL_GPU, reason="needs the simulated driver")
FRAMEWORKS = [pytest.param(name, marks=ON_GPU) for name in ("torch", "jax", "cupy")]
RANDOM = {"size": [40, 56], "crop": "random_resized", "flip": True}
END = b"\xff\xd9"


@pytest.fixture(scope="module")
def daemon():
    with Daemon({"workers": 2}) as running:
        yield running


@pytest.fixture
def ctl(tmp_path, daemon):
    return Ctl(tmp_path, daemon)


@pytest.fixture(autouse=True)
def bare_driver(monkeypatch):
    """Unless a test names a framework."""
    monkeypatch.delenv("LOADERD_COPIER", raising=False)  # Decoding needs the daemon's copies.
    load = _loader.load_framework
    monkeypatch.setattr(
        _loader, "load_framework", lambda name: load(name) if name else driver_framework.Adapter()
    )


def images(data, options, decoder, field=None, **keywords):
    keywords = {"batch_size": 8} | ({} if "devices" in keywords else {"device": "cuda"}) | keywords
    fields = {"image": {"image": options | {"decoder": decoder}} | (field or {})}
    return loaderd.Loader(data, fields=fields, **keywords)


def epoch(loader):
    """The rows, their samples, and which are valid."""
    batches = [(host(batch["image"]), batch.indices, batch.valid) for batch in loader]
    return [np.concatenate(part) for part in zip(*batches, strict=True)]


def on_cpu(data, options, **keywords):
    with images(data, options, "cpu", **keywords | {"framework": "numpy", "device": "cpu"}) as loader:
        return epoch(loader)


def assert_close(got, expected, exceptions=0):
    assert (got[0].shape, got[0].dtype) == (expected[0].shape, expected[0].dtype)
    assert got[1].tolist() == expected[1].tolist() and got[2].tolist() == expected[2].tolist()
    errors = abs(got[0].astype(int) - expected[0]).reshape(len(got[0]), -1).mean(1)
    assert (errors >= 1).sum() <= exceptions, (np.flatnonzero(errors >= 1), errors.max())


def gpu_images(ctl):
    (stream,) = wait_for(
        lambda: (found := ctl.streams()) and len(found) == 1 and found, "other streams to end"
    )
    return stream["gpu_images"]


def photos(count, **options):
    rng = random.Random(count)
    sizes = [(rng.randint(48, 200), rng.randint(48, 200)) for _ in range(count)]
    return [encode(photo(i, *size), subsampling=i % 3, **options) for i, size in enumerate(sizes)]


def stripes():
    pixels = np.zeros((90, 121, 3), np.uint8)
    pixels[:, ::3, 0] = pixels[:, 1::3, 2] = 255
    pixels[::5] = 0, 0, 255
    return encode(Image.fromarray(pixels), quality=95, subsampling="4:2:0")


def sampled_4_1_1():
    """Pillow writes none. Its groups have the same blocks as those of 4:2:0, in another arrangement."""
    file = bytearray(encode(photo(1, 64, 64), subsampling="4:2:0"))
    file[file.index(b"\xff\xc0") + 11] = 0x41
    return bytes(file)


def every_kind():
    """Five files for the GPU, then five that it cannot take, then two damaged ones, and one more for it."""
    image = photo(0, 150, 100)
    whole = encode(image)
    return [
        *(stripes(), encode(image.convert("L")), encode(image, optimize=True), whole + b"after its end"),
        encode(image, restart_marker_blocks=3),
        *(
            sampled_4_1_1(),
            encode(image, progressive=True),
            encode(image.convert("CMYK")),
            encode(image, "PNG"),
        ),
        encode(image, keep_rgb=True),
        *(whole[: len(whole) // 2] + END, whole[:1000] + whole[2500:], whole),
    ]


@pytest.mark.parametrize(
    "options",
    [
        RANDOM,
        RANDOM | {"size": 150, "mode": "gray"},
        {"size": [31, 17], "flip": 1},
        {"size": 101, "crop": "center", "flip": True},
        {"size": 48, "crop": "center", "resize": 57},
        {"size": 70, "crop": "random", "padding": 9, "flip": True},
        RANDOM | {"interpolation": "bicubic"},
        {"size": [130, 20], "interpolation": "bicubic", "mode": "gray"},
    ],
    ids=str,
)
def test_rows_are_the_cpus_within_one_level(ctl, options):
    data = class_folder(ctl, [*photos(14, quality=90), *photos(6, restart_marker_blocks=5), stripes()])
    with images(data, options, "gpu", shuffle=True, tail="uneven") as loader:
        got = epoch(loader)
        assert gpu_images(ctl) == 21
    assert_close(got, on_cpu(data, options, shuffle=True, tail="uneven"))


def speckled(seed):
    """Colours that jump from one pair of pixels to the next, so that any wrong neighbour shows."""
    rng, draw = np.random.default_rng(seed), random.Random(seed).choice
    width, height = rng.integers(48, 120, 2)
    pixels = rng.integers(256, size=(60, 60, 3), dtype=np.uint8).repeat(2, 0).repeat(2, 1)
    return encode(
        Image.fromarray(pixels[:height, :width]),
        quality=draw([1, 90, 90, 100]),
        subsampling=draw([0, 1, 2, 2, 2, 2]),
        restart_marker_blocks=draw([0, 0, 1, 7]),
    )


@pytest.mark.parametrize(
    "options",
    [
        RANDOM,
        RANDOM | {"scale": [0.01, 0.1], "interpolation": "bicubic"},
        {"size": 17, "crop": "random", "padding": 3, "flip": True},
        {"size": 5, "crop": "random", "resize": 11, "interpolation": "bicubic"},
    ],
    ids=str,
)
def test_no_pixel_is_far_from_pillows(ctl, options):
    """A mean hides a wrong edge. Decoders differ by up to 3 levels, and the bicubic filter adds to that."""
    files = [speckled(seed) for seed in range(96)]
    with images(class_folder(ctl, files), options, "gpu", batch_size=96) as loader:
        rows = epoch(loader)[0].astype(int)
        assert gpu_images(ctl) == 96
    for position, (row, file) in enumerate(zip(rows, files, strict=True)):
        expected = expected_row(io.BytesIO(file), options, row_key(0, 0, position))
        assert abs(row - expected).max() <= 5, position


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_images_in_parquet(ctl, compression):
    """They are read in place, or else from pages."""
    files, options = photos(14, quality=90), {"size": [31, 17]}
    table = pa.table({"image": [{"bytes": file, "path": None} for file in files]})
    pq.write_table(table, ctl.folder / "t.parquet", compression=compression, row_group_size=3)
    with images(ctl.folder / "t.parquet", options, "gpu", shuffle=True, tail="uneven") as loader:
        got = epoch(loader)
        assert gpu_images(ctl) == 14
    assert_close(got, on_cpu(class_folder(ctl, files), options, shuffle=True, tail="uneven"))


@pytest.mark.parametrize("framework", [None, *FRAMEWORKS])
def test_every_kind_of_file_in_one_batch(ctl, framework):
    data, options = class_folder(ctl, every_kind()), {"size": [90, 121]}
    keywords = {"batch_size": 13, "on_error": "replace"}
    with pytest.warns(UserWarning, match="0010.JPEG|0011.JPEG"):
        expected = on_cpu(data, options, **keywords)
        with images(data, options, "gpu", framework=framework, **keywords) as loader:
            assert_close(epoch(loader), expected)
            assert gpu_images(ctl) == 8
    assert expected[2].tolist() == [True] * 10 + [False, False, True]
    with images(data, options, "gpu", framework=framework, batch_size=5) as loader:
        batches = iter(loader)
        assert [next(batches).step, next(batches).step] == [0, 1]
        with pytest.raises(ValueError, match="0010.JPEG: the JPEG is damaged"):
            next(batches)


@pytest.mark.filterwarnings("ignore:.*JPEG")
def test_damage_has_the_same_outcome_as_on_the_cpu(ctl):
    rng, files = random.Random(1), []
    for original in (*photos(3), *photos(2, optimize=True), *photos(2, restart_marker_rows=1)):
        for _ in range(40):
            file, at, count = (
                bytearray(original),
                rng.randrange(600, len(original)),
                rng.choice([1, 2, 9, 300]),
            )
            file[at : at + count] = rng.choice([b"", bytes(count), rng.randbytes(count), b"\xff\0" * 3])
            files.append(bytes(file))
        files += [original[:-cut] + END for cut in (3, 4, 20)] + [original]
    data, keywords = class_folder(ctl, files), {"on_error": "replace", "max_errors": 1000, "batch_size": 44}
    expected = on_cpu(data, {"size": 32}, **keywords)
    # Some damage leaves valid codes whose values overflow. libjpeg wraps those, and the kernels clamp.
    with images(data, {"size": 32}, "gpu", **keywords) as loader:
        assert_close(epoch(loader), expected, exceptions=3)
    assert 50 < expected[2].sum() < len(files) - 50


@pytest.mark.parametrize(
    ("count", "size", "quality", "options"),
    [
        pytest.param(1030, (48, 48), 30, {"size": 8, "crop": "center"}, id="images"),
        pytest.param(9, (1100, 1000), 100, {"size": 40, "crop": "center"}, id="bytes"),
        pytest.param(12, (1500, 1500), 5, {"size": 200}, id="pixels"),
    ],
)
def test_more_than_is_decoded_at_once(ctl, count, size, quality, options):
    noise = np.random.default_rng(0).integers(256, size=(2, size[1], size[0], 3), dtype=np.uint8)
    files = [encode(Image.fromarray(each), quality=quality, subsampling=0) for each in noise]
    data = class_folder(ctl, [files[i % 3 == 0] for i in range(count)])
    with images(data, options, "gpu", batch_size=count, prefetch=1) as loader:
        assert_close(epoch(loader), on_cpu(data, options, batch_size=count))
        assert gpu_images(ctl) == count


def test_the_corpus(ctl):
    if not os.environ.get("LOADERD_CORPUS"):
        pytest.skip("LOADERD_CORPUS does not name the folder of public test files")
    root = Path(os.environ["LOADERD_CORPUS"]).resolve()
    data = class_folder(ctl, sorted([*root.glob("jpeg/*/*"), *root.glob("imagefolder/dali/*/*_640.jpg")]))
    options = {"size": 96, "crop": "center", "resize": 112, "exif": True}
    with pytest.warns(UserWarning, match="JPEG"), images(data, options, "gpu", on_error="replace") as loader:
        assert_close(epoch(loader), on_cpu(data, options, on_error="replace"))
        assert gpu_images(ctl) > 15


def test_seeks_and_a_new_daemon_keep_the_rows(tmp_path, monkeypatch):
    socket = f"@loaderd-test-{os.getpid()}-decoding"
    monkeypatch.setenv("LOADERD_SOCKET", socket)
    data = class_folder(Ctl(tmp_path), photos(48))
    with images(data, RANDOM, "gpu", shuffle=True, batch_size=4) as loader:
        with Daemon(socket=socket) as first:
            expected = on_cpu(data, RANDOM, shuffle=True, batch_size=4)
            for position in (40, 4, 24, 0):
                loader.seek(0, position)
                assert loader.peek().indices.tolist() == expected[1][position : position + 4].tolist()
            first.expected_status = -signal.SIGKILL
            first.process.kill()
        with Daemon(socket=socket):
            assert_close(epoch(loader), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_filler_rows_after_closes_and_a_fork_during_decoding(ctl):
    data, keywords = class_folder(ctl, photos(43)), {"shuffle": True, "tail": "pad"}
    for _ in range(3):
        with images(data, RANDOM, "gpu", **keywords) as loader:
            loader.peek()
    with images(data, RANDOM, "gpu", **keywords) as loader:
        loader.peek()
        if not (child := os.fork()):
            try:
                loader.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        got = epoch(loader)
    assert got[2].tolist() == [True] * 43 + [False] * 5
    assert_close(got, on_cpu(data, RANDOM, **keywords))


def test_two_fields_on_several_gpus_beside_rows_that_outgrow_the_ring(ctl):
    files = photos(24)
    with tarfile.open(ctl.folder / "a.tar", "w") as tar:
        for i in range(600):
            members = {
                "a.jpg": files[i % 24],
                "b.jpg": files[-i % 24],
                "bin": bytes(10**6 if i == 531 else 3),
            }
            for name, content in members.items():
                member = tarfile.TarInfo(f"{i}.{name}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))

    def rows(decoder):
        fields = {name: {"image": RANDOM | {"decoder": decoder}} for name in ("a.jpg", "b.jpg")}
        keywords = {"batch_size": 4, "devices": [gpu(0), [gpu(1), gpu(2)]] if not REAL_GPU else [gpu(0)] * 2}
        with loaderd.Loader(
            ctl.folder / "a.tar", fields=fields | {"bin": {"as": "bytes"}}, **keywords
        ) as loader:
            loader.seek(0, 504)
            got = np.array([[batch["a.jpg"], batch["b.jpg"]] for batch in loader], int)
            assert gpu_images(ctl) == (192 if decoder == "gpu" else 0)
            return got

    assert abs(rows("gpu") - rows("cpu")).mean((-3, -2, -1)).max() < 1


@pytest.mark.filterwarnings("ignore:on_error")
def test_a_batch_that_is_filled_again_for_a_replacement_has_all_its_room(ctl):
    members = {}
    for i, file in enumerate([*photos(15), b"bad"]):
        members |= {f"{i}.image": file, f"{i}.txt": b"x" * i}
    data, keywords = write_tar(ctl.folder / "a.tar", members), {"batch_size": 16, "on_error": "replace"}
    with images(data, RANDOM, "gpu", **keywords) as loader:
        got = epoch(loader)
        assert gpu_images(ctl) == 16
    assert_close(got, on_cpu(data, RANDOM, **keywords))


def test_auto_leaves_the_gpu_only_what_the_workers_cannot_keep_up_with(ctl, monkeypatch):
    # Slots that wait for an event may go back late and together, which makes a backlog.
    monkeypatch.setattr(
        driver_framework.Adapter, "give_back", lambda self, lease, shards: lease.release(None)
    )
    data = class_folder(ctl, photos(16) * 10)
    with images(data, RANDOM, "auto", prefetch=7) as loader:
        rows = []
        for batch in loader:
            rows.append(batch["image"])
            wait_for(lambda: ctl.streams()[-1]["ready_slots"] == 8, "a full ring")
            if batch.step == 7:
                at_first = gpu_images(ctl)
        assert 0 < at_first == gpu_images(ctl)
    expected = on_cpu(data, RANDOM)
    assert_close([np.concatenate(rows), *expected[1:]], expected)


def test_auto_fills_the_cache_from_the_second_epoch_if_the_gpu_had_to_help(ctl):
    def cache():
        return ctl.json("status")["daemons"][0]["image_cache"]

    before = cache()
    with images(class_folder(ctl, photos(16) * 10), RANDOM, "auto", prefetch=7) as loader:
        loader.peek()
        wait_for(lambda: ctl.streams()[-1]["ready_slots"] == 8, "a full ring")
        assert cache()["misses"] > before["misses"] and cache()["images"] == before["images"]
        epoch(loader), epoch(loader)
        assert cache()["images"] > before["images"]


@pytest.mark.parametrize(("decoder", "on_gpu"), [("auto", 0), ("gpu", 160)])
def test_auto_takes_cached_images_first_and_gpu_never_does(ctl, decoder, on_gpu):
    data = class_folder(ctl, photos(16) * 10)
    expected = on_cpu(data, RANDOM)
    with images(data, RANDOM, decoder) as loader:
        assert_close(epoch(loader), expected)
        assert gpu_images(ctl) == on_gpu


@pytest.mark.parametrize(
    "option", [{"views": 2}, {"mode": "unchanged"}, {"interpolation": "nearest"}], ids=str
)
def test_options_that_only_the_cpu_has(ctl, option):
    data, (key,) = class_folder(ctl, photos(16) * 10), option
    with pytest.raises(ValueError, match=f'decoder: is "gpu", but only the CPU decodes with "{key}"'):
        len(images(data, RANDOM | option, "gpu"))
    with images(data, RANDOM | option, "auto") as loader:
        assert np.array_equal(epoch(loader)[0], on_cpu(data, RANDOM | option)[0])


def assert_only_the_cpu_decodes(data, remedy):
    with pytest.raises(RuntimeError, match=f"field 'image'.*{remedy}.*\"auto\""):
        len(images(data, RANDOM, "gpu"))
    with pytest.warns(UserWarning, match=f"only the CPU.*{remedy}"), images(data, RANDOM, "auto") as loader:
        assert np.array_equal(epoch(loader)[0], on_cpu(data, RANDOM)[0])


def test_without_nvrtc_gpu_fails_and_auto_uses_the_cpu(ctl, monkeypatch):
    monkeypatch.setattr(_gpu, "_candidates", lambda major: ["libnone.so"])
    _gpu._use_nvrtc.cache_clear()
    assert_only_the_cpu_decodes(class_folder(ctl, photos(8)), r"pip install 'loaderd\[nvrtc\]'")


@SIMULATED
def test_without_memory_gpu_fails_and_auto_uses_the_cpu(ctl):
    data = class_folder(ctl, photos(8))
    with driver_framework.memory_taken(left_bytes=100 << 20):
        assert_only_the_cpu_decodes(data, "free memory on that GPU")


def test_consumers_that_cannot_decode(ctl):
    data = class_folder(ctl, photos(8))
    expected = on_cpu(data, RANDOM)[0]
    for keywords, cause in [
        ({"framework": "numpy", "device": "cpu"}, "deliver to a GPU"),
        ({"framework": "numpy", "device": "cpu", "transform": dict}, "a transform"),
    ]:
        with pytest.raises(ValueError, match=f'"gpu", but.*{cause}'):
            len(images(data, RANDOM, "gpu", **keywords))
        with images(data, RANDOM, "auto", **keywords) as loader:
            assert np.array_equal(epoch(loader)[0], expected)

    def spec(decoder):
        fields = {"image": {"image": RANDOM | {"decoder": decoder}}}
        return {"data": data, "fields": fields, "batch_size": 8, "devices": [gpu(0)]}

    assert "this program has no GPU decoder" in ctl.dump_fails(spec("gpu"))
    assert np.array_equal(ctl.dump(spec("auto"))["image"], expected)
    ctl.run("check", spec("gpu"))
    with ctl.consumer(spec("cpu") | {"data": class_folder(ctl, [encode(photo(0, 900, 900))] * 8)}):
        wait_for(lambda: '"decoder": "auto"' in ctl.streams()[-1].get("advice", ""), "the advice")


@SIMULATED
def test_status_blames_a_slow_gpu_decoder(ctl):
    """The simulated kernels take long over so many pixels, and the daemon little over so few bytes."""
    done = threading.Event()

    def consume():
        while not done.is_set():
            loader._open().session.take()  # A copy would wait for the simulator, which the kernels occupy.

    data = class_folder(ctl, [encode(Image.new("RGB", (600, 600)))] * 8)
    with images(data, {"size": 8, "crop": "center"}, "gpu", batch_size=2, prefetch=3) as loader:
        (thread := threading.Thread(target=consume)).start()
        try:
            wait_for(lambda: "decoder is the limit" in str(ctl.streams()), "the advice")
        finally:
            done.set()
            thread.join()


NORMALIZE = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@pytest.mark.parametrize("framework", [None, *FRAMEWORKS])
def test_one_kernel_converts_as_numpy_does(monkeypatch, framework):
    monkeypatch.setattr(_gpu, "_LEAST_ELEMENTS", 1)
    for shape, options in [
        ((5, 7, 3), {"normalize": NORMALIZE}),
        ((5, 7, 3), {"normalize": NORMALIZE, "cast": "float16", "layout": "chw"}),
        ((2, 9, 3, 3), {"normalize": NORMALIZE, "cast": "bfloat16", "layout": "chw"}),
        ((3, 5, 4), {"layout": "chw"}),
        ((1, 3, 2), {"normalize": {"mean": 0.5}, "layout": "chw"}),
        ((5, 7), {"cast": "float16", "layout": "chw"}),
        ((), {"cast": "float32"}),
    ]:
        data = np.random.default_rng(0).integers(256, size=(37, *shape), dtype=np.uint8)
        expected = data[..., None] if len(shape) == 2 else data
        if normalize := options.get("normalize"):
            expected = (expected / 255 - normalize["mean"]) / normalize.get("std", 1)
        expected = np.moveaxis(expected, -1, -3) if "layout" in options else expected
        dtype = _numpy.find_dtype(options.get("cast", "float32" if normalize else "uint8"))
        with loaderd.Loader(
            data, batch_size=37, device="cuda", framework=framework, fields={"data": options}
        ) as loader:
            (got,) = loader.peek()
        assert str(got.dtype).endswith(dtype.name) and tuple(got.shape) == expected.shape
        got = host(got.float() if framework == "torch" else got.astype("float32"))
        half_step = {"float16": 2**-11, "bfloat16": 2**-8}.get(dtype.name, 0)
        np.testing.assert_allclose(got, expected, rtol=half_step, atol=1e-6)


def normalized_levels(**keywords):
    """Every byte in every channel."""
    data = np.arange(256, dtype=np.uint8).repeat(3).reshape(4, 8, 8, 3)
    with loaderd.Loader(data, batch_size=4, fields={"data": {"normalize": NORMALIZE}}, **keywords) as loader:
        return host(loader.peek()["data"]).reshape(256, 3)


@pytest.mark.parametrize("framework", [pytest.param(name, marks=ON_GPU) for name in ("torch", "cupy")])
def test_the_kernel_gives_the_bits_of_the_frameworks_own(monkeypatch, framework):
    own = normalized_levels(device="cuda", framework=framework)
    monkeypatch.setattr(_gpu, "_LEAST_ELEMENTS", 1)
    assert normalized_levels(device="cuda", framework=framework).tobytes() == own.tobytes()


def test_the_kernel_rounds_twice_as_numpy_does_unless_it_is_to_fuse(monkeypatch):
    monkeypatch.setattr(_gpu, "_LEAST_ELEMENTS", 1)
    twice = normalized_levels(device="cpu", framework="numpy")
    assert normalized_levels(device="cuda").tobytes() == twice.tobytes()

    monkeypatch.setattr(_gpu, "converter", functools.partial(_gpu.converter, fused=True))
    mean, std = np.array(NORMALIZE["mean"]), np.array(NORMALIZE["std"])
    scale, shift = (part.astype("float32").astype("float64") for part in (1 / (255 * std), -mean / std))
    once = (np.arange(256)[:, None] * scale + shift).astype("float32")
    assert normalized_levels(device="cuda").tobytes() == once.tobytes() != twice.tobytes()


@pytest.mark.skipif(not REAL_GPU, reason="needs a real GPU: make test-gpu")
@pytest.mark.filterwarnings("ignore:.*JPEG")
def test_a_slow_kernel_reads_its_batch_untouched(ctl):
    torch = pytest.importorskip("torch")
    data, options = class_folder(ctl, every_kind() * 12), RANDOM | {"scale": [1, 1]}
    keywords = {"batch_size": 13, "on_error": "replace", "shuffle": True, "prefetch": 1}
    with images(data, options, "gpu", framework="torch", copy=False, **keywords) as loader:
        batches = []
        for batch in loader:
            torch.cuda._sleep(40_000_000)
            batches.append((batch["image"].clone(), batch.indices, batch.valid))
    got = [np.concatenate([host(part) for part in parts]) for parts in zip(*batches, strict=True)]
    # The CPU misses damage below its crop, and the check before the GPU then leaves that file to it.
    assert_close(got, on_cpu(data, options, **keywords))


@pytest.mark.skipif(not REAL_GPU, reason="needs a real GPU: make test-gpu")
def test_decoding_goes_on_during_a_graph_capture(ctl):
    torch = pytest.importorskip("torch")
    data = class_folder(ctl, photos(128))
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with images(data, RANDOM, "gpu", framework="torch") as loader:
        loader.seek(1, 0)
        loader.peek()
        with torch.cuda.graph(graph):
            total += 1
            loader.seek(0, 0)
            assert select.select([loader._open().session.stream], [], [], 60)[0]
            wait_for(lambda: ctl.streams()[-1]["ready_slots"] == ctl.streams()[-1]["slots"], "a full ring")
            total += 1
        graph.replay()
        assert total.item() == 2
        assert_close(epoch(loader), on_cpu(data, RANDOM))
