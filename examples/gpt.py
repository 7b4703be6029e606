"""Trains a small GPT on nanoGPT's token files, train.bin and val.bin. Needs PyTorch.

python examples/gpt.py FOLDER
"""

import argparse
from pathlib import Path

import loaderd
import torch
from torch import nn


class GPT(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.places = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss of predicting each token of the windows from those before it."""
        inputs, targets = windows[:, :-1], windows[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1], device=inputs.device)
        x = self.tokens(inputs) + self.places.weight
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small GPT on raw uint16 tokens.")
    parser.add_argument("folder", type=Path, help="holds train.bin and val.bin")
    parser.add_argument("--vocabulary", type=int, default=65, help="65 for Shakespeare's characters")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--context", type=int, default=128, help="the tokens that a row predicts")
    parser.add_argument("--width", type=int, default=128, help="of the model; a multiple of 4")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def open_windows(arguments: argparse.Namespace, name: str, shuffle: bool) -> loaderd.Loader:
    # A window's last token is only a target, and the next window starts with it.
    source = {
        "path": str(arguments.folder / name),
        "dtype": "uint16",
        "window": arguments.context + 1,
        "overlap": 1,
    }
    return loaderd.Loader(
        {"tokens": source},
        fields={"tokens": {"dtype": "int64"}},
        batch_size=arguments.batch_size,
        shuffle=shuffle,
        device=arguments.device,
    )


def train(model: GPT, loader: loaderd.Loader, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step, (windows,) in zip(range(steps), loader.steps(), strict=False):
        loss = model(windows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


def validate(model: GPT, loader: loaderd.Loader) -> float:
    total, rows = 0.0, 0
    with torch.no_grad():
        for (windows,) in loader:
            total += model(windows).item() * len(windows)
            rows += len(windows)
    return total / rows


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    model = GPT(arguments.vocabulary, arguments.context, arguments.width).to(arguments.device)
    with open_windows(arguments, "train.bin", shuffle=True) as loader:
        train(model, loader, arguments.steps)
    with open_windows(arguments, "val.bin", shuffle=False) as loader:
        print(f"validation: loss {validate(model, loader):.4f}")


if __name__ == "__main__":
    main()
