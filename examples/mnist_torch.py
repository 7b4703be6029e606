"""Trains a small network on MNIST in PyTorch, alone or under torchrun. The last fifth is held out.

python examples/mnist_torch.py t10k-images-idx3-ubyte.gz t10k-labels-idx1-ubyte.gz
torchrun --nproc-per-node 2 examples/mnist_torch.py t10k-images-idx3-ubyte.gz t10k-labels-idx1-ubyte.gz
"""

import argparse
import os

import loaderd
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("images")
parser.add_argument("labels")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument(
    "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
)
args = parser.parse_args()

if args.device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
if dist.is_torchelastic_launched():
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")

with loaderd.Loader(args.labels, batch_size=1, rank=0, world=1) as labels:
    samples = len(labels)


def load(subset: range, shuffle: bool) -> loaderd.Loader:
    return loaderd.Loader(
        {"image": args.images, "label": args.labels},
        fields={
            "image": {"normalize": {"mean": 0.13, "std": 0.31}, "layout": "chw"},
            "label": {"dtype": "int64"},
        },
        subset=subset,
        global_batch_size=64,
        shuffle=shuffle,
        device=args.device,
    )


train = load(range(samples * 4 // 5), shuffle=True)
test = load(range(samples * 4 // 5, samples), shuffle=False)

torch.manual_seed(0)
model: nn.Module = nn.Sequential(
    *(nn.Conv2d(1, 16, 5, stride=2), nn.ReLU()),
    *(nn.Conv2d(16, 32, 5, stride=2), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
).to(args.device)
if dist.is_initialized():
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for epoch in range(args.epochs):
    for image, label in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(image), label).backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    correct, seen = torch.zeros((), device=args.device), 0
    with torch.no_grad():
        for batch in test:
            image, label = batch
            # Ranks take equal steps, so the last one may hold filler.
            correct += (model(image).argmax(1) == label)[batch.valid].sum()
            seen += batch.global_num_valid
    if dist.is_initialized():
        dist.all_reduce(correct)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"epoch {epoch}: accuracy {correct.item() / seen:.4f} on {seen} images")

if dist.is_initialized():
    dist.destroy_process_group()
