"""PyTorch: tensors, training, compilation, CUDA graphs and Lightning."""

import functools
import gc
import gzip

import loaderd
import numpy as np
import pytest
import torch
from loader_helpers import DEVICES, ON_GPU, order, seen

load = functools.partial(loaderd.Loader, framework="torch")
on_each_device = pytest.mark.parametrize("device", DEVICES)
on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.int64])
def test_tensors_are_sources(device, dtype):
    values = (torch.arange(40.0, requires_grad=True).reshape(4, 10).T / 4).to(dtype)
    (got,) = load(values, batch_size=10, device=torch.device(device)).peek()
    assert (got.dtype, got.device.type, got.requires_grad) == (dtype, device, False)
    assert torch.equal(got.cpu().double(), values.double())


@on_each_device
def test_normalize_into_bfloat16_under_autocast(device, pictures):
    fields = {"data": {"cast": torch.bfloat16, "normalize": {"mean": 0.5, "std": 0.25}, "layout": "chw"}}
    with torch.autocast(device, torch.bfloat16):
        (got,) = load(pictures, fields=fields, batch_size=100, device=device).peek()
    expected = (torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    torch.testing.assert_close(got.cpu(), expected.bfloat16())


def test_lent_tensors_are_the_ring_and_forget_what_the_user_did():
    loader = load(np.arange(100, dtype=np.float32), batch_size=2, prefetch=2, copy=False)
    with torch.inference_mode():
        list(loader)
    addresses = set()
    for (x,) in loader:
        assert (x.shape, x.requires_grad, x.is_inference()) == ((2,), False, False)
        addresses.add(x.unsqueeze_(0).requires_grad_().data_ptr())
    assert len(addresses) <= 3


@on_each_device
@pytest.mark.parametrize("copy", [True, False])
def test_losses_equal_those_of_plain_indexing(mnist, device, copy):
    def losses(batches):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(784, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)).to(
            device
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for image, label in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(image.flatten(1) / 255), label.long())
            loss.backward()
            optimizer.step()
            yield loss.detach()

    def read(path, header_bytes):
        with gzip.open(path) as file:
            return torch.frombuffer(bytearray(file.read()[header_bytes:]), dtype=torch.uint8).to(device)

    images, labels = read(mnist[0], 16).reshape(-1, 28, 28), read(mnist[1], 8)
    plain = ((images[rows], labels[rows]) for rows in torch.tensor(order(0, 8000)).split(64))
    loader = load(tuple(mnist), subset=[0, 8000], batch_size=64, shuffle=True, device=device, copy=copy)
    assert torch.equal(torch.stack(list(losses(loader))), torch.stack(list(losses(plain))))


@on_each_device
def test_compiled_step_is_not_recompiled_for_each_batch(device):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend, fullgraph=True)
    def step(batch):
        x, y = batch
        return x + y

    torch.compiler.reset()
    loader = load((np.arange(100), np.arange(100)), batch_size=10, device=device, copy=False, prefetch=2)
    assert torch.cat([step(batch) for batch in loader]).tolist() == list(range(0, 200, 2))
    assert len(graphs) == 1


@on_cuda
def test_step_compiled_into_cuda_graphs(device):
    step = torch.compile(lambda x: x * 2 + 1, backend="cudagraphs")
    loader = load(np.arange(100, dtype=np.float32), batch_size=5, device=device, prefetch=2)
    assert torch.cat([step(x).clone() for (x,) in loader]).tolist() == list(range(1, 200, 2))


@on_cuda
@pytest.mark.parametrize("copy", [True, False])
def test_graph_is_captured_while_releases_are_pending(device, copy):
    batches = iter(load(np.arange(100), batch_size=5, device=device, copy=copy, prefetch=4))
    static, side, graph = (
        torch.zeros(5, dtype=torch.int64, device=device),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    gc.collect()  # Freeing a ring that an earlier test borrowed would wait for the GPU.
    static.mul_(2)  # Loading a kernel would wait for the GPU.
    torch.cuda._sleep(400_000_000)
    results = [next(batches)[0] * 2 for _ in range(3)]
    # torch.cuda.graph would first wait for the GPU, and so for the releases.
    with torch.cuda.stream(side):
        graph.capture_begin()
        doubled = static * 2
        with pytest.raises(RuntimeError, match="being captured"):
            next(batches)
        graph.capture_end()
    for (x,) in batches:
        static.copy_(x)
        graph.replay()
        results.append(doubled.clone())
    assert torch.cat(results).tolist() == list(range(0, 200, 2))


@on_each_device
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_from_every_kind_of_checkpoint(device, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    environments = pytest.importorskip("lightning.pytorch.plugins.environments")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.trained, self.validated = [], []

        def training_step(self, batch):
            self.trained += seen([batch])
            return (batch[0] * self.weight).mean()

        def validation_step(self, batch):
            self.validated += seen([batch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    def fit(callbacks=(), checkpoint=None):
        model = Model()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator=device,
            devices=1,
            # Left to find its cluster, Lightning starts MPI wherever mpi4py is installed.
            plugins=[environments.LightningEnvironment()],
            max_epochs=3,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            **quiet,
        )
        train = load(np.arange(20), batch_size=5, shuffle=True, device=device)
        trainer.fit(model, train, load(np.arange(7), batch_size=2, device=device), ckpt_path=checkpoint)
        return model

    save = functools.partial(lightning.callbacks.ModelCheckpoint, tmp_path, save_top_k=-1)
    unbroken = fit([save("{step}", every_n_train_steps=2), save("{epoch}", every_n_epochs=1)])
    assert unbroken.trained == order(0, 20) + order(1, 20) + order(2, 20)
    assert unbroken.validated == [0, 1, 2, 3] + 3 * list(range(7))
    for name, steps in {"step=2": 2, "step=6": 6, "step=4": 4, "epoch=0": 4}.items():
        assert fit(checkpoint=tmp_path / f"{name}.ckpt").trained == unbroken.trained[5 * steps :], name
