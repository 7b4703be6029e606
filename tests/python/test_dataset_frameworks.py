"""Python datasets and tables with PyTorch and JAX, on the host and on a GPU."""

import importlib.util
import os
from pathlib import Path

import loaderd
import numpy as np
import pytest
from harness import assert_same, random_array
from loader_helpers import DEVICES, ON_GPU, host
from made import epoch, load

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("device", DEVICES)
def test_an_image_folder_gives_what_dataloader_does(tmp_path, device):
    vision, image = pytest.importorskip("torchvision"), pytest.importorskip("PIL.Image")
    for i in range(10):
        (tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        image.fromarray(random_array(i, (20 + i, 30, 3))).save(tmp_path / "ab"[i % 2] / f"{i}.jpg")
    steps = [vision.transforms.Resize((8, 8)), vision.transforms.ToTensor(), lambda x: x.flip(0)]
    folder = vision.datasets.ImageFolder(tmp_path, vision.transforms.Compose(steps))
    dataset = torch.utils.data.Subset(folder, range(9, 0, -1))
    with loaderd.Loader(dataset, batch_size=4, num_workers=2, device=device, framework="torch") as loader:
        for ours, theirs in zip(loader, torch.utils.data.DataLoader(dataset, batch_size=4), strict=True):
            for got, expected in zip(ours, theirs, strict=True):
                assert got.device.type == device
                assert_same(host(got), expected.numpy())


def test_torch_draws_differ_everywhere_and_repeat_for_any_workers():
    def run(num_workers):
        draws = []
        for rank in range(2):
            options = {"batch_size": 8, "rank": rank, "world": 2, "num_workers": num_workers}
            with load(32, lambda _: torch.randint(2**62, ()), **options) as loader:
                draws += [int(value) for _ in range(2) for (values,) in loader for value in values]
        return draws

    before = torch.get_rng_state()
    first = run(4)
    assert len(set(first)) == 64
    assert run(0) == first
    assert torch.equal(torch.get_rng_state(), before)


def test_workers_use_one_thread_though_the_parent_has_used_many():
    (torch.ones(1 << 20) * 2).sum()
    threads, sums = epoch(
        4, lambda i: (torch.get_num_threads(), torch.full((1 << 20,), i).sum()), batch_size=2, num_workers=2
    )
    assert (set(threads), list(sums >> 20)) == ({1}, [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("source", "target"),
    [("bfloat16", "bfloat16"), ("float32", "bfloat16"), ("bfloat16", "float64"), ("bfloat16", "float8_e5m2")],
)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_dtypes_that_numpy_lacks_come_through(source, target, shape):
    x = torch.randn(6, *shape, generator=torch.Generator().manual_seed(0)).to(getattr(torch, source))
    fields = {"data": {"dtype": target}}
    with load(6, x.requires_grad_().__getitem__, batch_size=6, framework="torch", fields=fields) as loader:
        (got,) = loader.peek()
    assert got.dtype == getattr(torch, target)
    assert torch.equal(got.float(), x.detach().to(got.dtype).float())


@pytest.mark.parametrize(
    ("tensor", "words"),
    [(torch.eye(2).to_sparse(), "no plain tensor"), (torch.ones(2, device="meta"), "on meta")],
)
def test_a_tensor_that_is_no_host_array_is_refused(tensor, words):
    with pytest.raises(ValueError, match=f"sample 0: .*{words}"):
        epoch(2, lambda i: tensor, batch_size=2)


@pytest.mark.parametrize("device", DEVICES)
def test_jax_gets_narrowed_samples_and_many_gathers(device):
    pytest.importorskip("jax")
    options = {"framework": "jax", "device": device}
    with load(8, lambda i: (i / 3, 2**31 - 5 + i % 6), batch_size=4, num_workers=2, **options) as loader:
        batches = iter(loader)
        thirds, wholes = next(batches)
        assert_same(host(thirds), np.float32(np.arange(4) / 3))
        assert_same(host(wholes), np.int32(2**31 - 5 + np.arange(4)))
        with pytest.raises(ValueError, match="sample 5: .*does not fit int32"):
            next(batches)
    with loaderd.Table(np.arange(9), max_rows=2, prefetch=1, **options) as table:
        pending = [table.gather([i, 8 - i]) for i in range(9)]
        assert [host(each.result()[0]).tolist() for each in pending] == [[i, 8 - i] for i in range(9)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_table_gathers_tensors_by_tensors(device):
    x = torch.from_numpy(random_array(0, (5000, 128), "int32"))
    with loaderd.Table(x, max_rows=4000, device=device, framework="torch", prefetch=1) as table:
        ids = [
            torch.randint(5000, (n,), generator=torch.Generator().manual_seed(n)) for n in (4000, 0, 1, 999)
        ]
        for each, pending in [(each, table.gather(each)) for each in ids]:
            (rows,) = pending.result()
            assert rows.device.type == device
            assert torch.equal(rows.cpu(), x[each])


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_workers_hold_nothing_of_the_gpu(device):
    def gpu_descriptors(_):
        with os.scandir("/proc/self/fd") as entries:
            return sum("nvidia" in os.readlink(entry) for entry in entries)

    busy = torch.ones(4, device=device)
    assert gpu_descriptors(0)
    with load(8, gpu_descriptors, batch_size=4, num_workers=2, device=device, framework="torch") as loader:
        assert [int(counts.sum()) for (counts,) in loader] == [0, 0]
    assert busy.sum() == 4


@pytest.mark.parametrize("device", DEVICES)
def test_the_graphsage_example_learns(tmp_path, capsys, device):
    spec = importlib.util.spec_from_file_location(
        "graphsage", Path(__file__).parents[2] / "examples/graphsage.py"
    )
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    example.train(tmp_path / "features.npy", nodes=4000, steps=20, device=device)
    assert float(capsys.readouterr().out.split()[-1]) > 0.7


def test_an_iterable_dataset_and_a_dataset_among_arrays_are_refused():
    class Endless(torch.utils.data.IterableDataset):
        def __len__(self):
            return 4

        def __iter__(self):
            return iter(range(4))

    with pytest.raises(TypeError, match="Endless is an IterableDataset"):
        loaderd.Loader(Endless(), batch_size=2)
    splits = {"train": torch.utils.data.TensorDataset(torch.arange(4))}
    with pytest.raises(TypeError, match="field 'train' is a Python dataset"):
        len(loaderd.Loader(splits, batch_size=2, framework="numpy"))


def test_a_large_gather_reaches_the_host_whole():
    x = random_array(2, (50, 100_001))
    ids = np.random.default_rng(2).integers(len(x), size=400)
    with loaderd.Table(x, max_rows=len(ids), prefetch=1, framework="torch", device="cpu") as features:
        assert_same(features.gather(ids).result()[0].numpy(), x[ids])
