"""Trains a ResNet-18 on a folder of class folders. Needs PyTorch and torchvision.

python examples/resnet.py FOLDER
"""

import argparse

import loaderd
import torch
import torchvision


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a ResNet-18 on a folder of class folders.")
    parser.add_argument("folder", help="holds a folder of pictures for each class")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=224, help="the side of a crop, in pixels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    image = {
        # The daemon does this part, on the CPU.
        "image": {"size": arguments.size, "crop": "random_resized", "flip": True},
        # This part runs on the device, in the trainer's own stream.
        "cast": "float32",
        "normalize": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
        "layout": "chw",
    }
    with loaderd.Loader(
        arguments.folder,
        fields={"image": image},
        batch_size=arguments.batch_size,
        shuffle=True,
        tail="pad",  # Batch normalisation cannot take a last batch of one.
        device=arguments.device,
    ) as loader:
        if not loader.classes:
            raise SystemExit(f"{arguments.folder} has no classes; give a folder of class folders")
        model = torchvision.models.resnet18(num_classes=len(loader.classes)).to(arguments.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
        for epoch in range(arguments.epochs):
            total = torch.zeros((), device=arguments.device)
            for images, labels in loader:
                loss = torch.nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                optimizer.step()
                total += loss.detach()
            print(f"epoch {epoch}: loss {total.item() / len(loader):.4f}", flush=True)


if __name__ == "__main__":
    main()
