"""Trains GraphSAGE on a synthetic graph, gathering the next step's features during this one.

python examples/graphsage.py [--nodes N] [--steps N] [--device cuda]
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import loaderd
import numpy as np
import torch
from numpy.typing import NDArray

Ids = NDArray[np.int64]

CLASSES = 8
FEATURES = 128
DEGREE = 16
FANOUT = 8
SEEDS = 256  # Nodes to classify in a step.


def make_graph(path: Path, nodes: int, rng: np.random.Generator) -> tuple[Ids, Ids]:
    """Saves the features, and gives each node's class and neighbours.

    A node's features are mostly noise, but most of its neighbours share its class, so averaging them helps.
    """
    labels = np.arange(nodes, dtype=np.int64) % CLASSES
    alike = rng.integers(nodes // CLASSES, size=(nodes, DEGREE)) * CLASSES + labels[:, None]
    neighbours = np.where(rng.random((nodes, DEGREE)) < 0.8, alike, rng.integers(nodes, size=(nodes, DEGREE)))
    centres = 0.1 * rng.standard_normal((CLASSES, FEATURES), dtype=np.float32)
    np.save(path, centres[labels] + rng.standard_normal((nodes, FEATURES), dtype=np.float32))
    return labels, neighbours


def sample_hops(neighbours: Ids, rng: np.random.Generator) -> list[Ids]:
    """Seed nodes, FANOUT neighbours of each, and FANOUT of each of those."""
    hops = [rng.integers(len(neighbours), size=SEEDS)]
    for _ in range(2):
        picks = rng.integers(DEGREE, size=(len(hops[-1]), FANOUT))
        hops.append(neighbours[hops[-1][:, None], picks].ravel())
    return hops


def combine(own: torch.Tensor, around: torch.Tensor) -> torch.Tensor:
    """Each node's vector beside the mean of its neighbours'."""
    return torch.cat([own, around.view(len(own), FANOUT, -1).mean(dim=1)], dim=1)


class GraphSage(torch.nn.Module):
    def __init__(self, hidden: int = 64) -> None:
        super().__init__()
        self.first = torch.nn.Linear(2 * FEATURES, hidden)
        self.second = torch.nn.Linear(2 * hidden, CLASSES)

    def forward(self, seeds: torch.Tensor, near: torch.Tensor, far: torch.Tensor) -> torch.Tensor:
        own = self.first(combine(seeds, near)).relu()
        around = self.first(combine(near, far)).relu()
        scores: torch.Tensor = self.second(combine(own, around))
        return scores


def train(path: Path, nodes: int, steps: int, device: str) -> None:
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    labels, neighbours = make_graph(path, nodes, rng)
    model = GraphSage().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    max_rows = SEEDS * (1 + FANOUT + FANOUT**2)
    with loaderd.Table(path, max_rows=max_rows, device=device, framework="torch") as features:
        upcoming = sample_hops(neighbours, rng)
        pending = features.gather(np.concatenate(upcoming))
        for step in range(1, steps + 1):
            hops, ready = upcoming, pending
            upcoming = sample_hops(neighbours, rng)
            pending = features.gather(np.concatenate(upcoming))  # It runs while this step trains.

            (rows,) = ready.result()
            target = torch.from_numpy(labels[hops[0]]).to(device)
            scores = model(*rows.split([len(hop) for hop in hops]))
            loss = torch.nn.functional.cross_entropy(scores, target)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            if step % 10 == 0 or step == steps:
                accuracy = (scores.argmax(dim=1) == target).float().mean()
                print(f"step {step}: loss {loss.item():.3f}, accuracy {accuracy.item():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains GraphSAGE on a synthetic graph.")
    parser.add_argument("--nodes", type=int, default=200_000)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.nodes < CLASSES:
        parser.error(f"--nodes must be at least {CLASSES}")
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder) / "features.npy", arguments.nodes, arguments.steps, arguments.device)


if __name__ == "__main__":
    main()
