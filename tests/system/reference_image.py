"""The `image` option as docs/images.md specifies it. As in torchvision, Pillow does the pixels."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from reference_order import at


def uniform(key: int, draw: int, least: float = 0, most: float = 1) -> float:
    return least + (most - least) * ((at(key, draw) >> 11) / 2**53)


def random_box(
    key: int, width: int, height: int, scale=(0.08, 1), ratio=(3 / 4, 4 / 3)
) -> tuple[int, int, int, int]:
    """Left, top, width and height."""
    for attempt in range(10):
        area = width * height * uniform(key, 3 + 2 * attempt, *scale)
        aspect = math.exp(uniform(key, 4 + 2 * attempt, *map(math.log, ratio)))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return at(key, 2) % (width - w + 1), at(key, 1) % (height - h + 1), w, h
    w = max(1, round(height * ratio[1])) if width / height > ratio[1] else width
    h = max(1, round(width / ratio[0])) if width / height < ratio[0] else height
    return (width - w) // 2, (height - h) // 2, w, h


def center_crop(picture: Image.Image, size: tuple[int, int], resize: int | None) -> Image.Image:
    if resize:
        picture = picture.resize(
            [resize * side // min(picture.size) for side in picture.size], Image.BILINEAR
        )
    spare = [side - wanted for side, wanted in zip(picture.size, size, strict=True)]
    left, top = (round(extra / 2) if extra >= 0 else -(-extra // 2) for extra in spare)
    return picture.crop((left, top, left + size[0], top + size[1]))


def expected_row(path: Path, options: dict, key: int = 0) -> np.ndarray:
    with Image.open(path) as stored:
        picture = ImageOps.exif_transpose(stored) if options.get("exif") else stored.copy()
    if picture.mode == "I;16":  # Pillow would clip it.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    picture.info.pop("transparency", None)
    picture = picture.convert("RGB").convert("L" if options.get("mode") == "gray" else "RGB")
    if "size" in options:
        size = tuple(np.broadcast_to(options["size"], 2).tolist()[::-1])
        if options.get("crop") == "center":
            picture = center_crop(picture, size, options.get("resize"))
        elif options.get("crop") == "random_resized":
            ranges = {name: options[name] for name in ("scale", "ratio") if name in options}
            left, top, w, h = random_box(key, *picture.size, **ranges)
            picture = picture.crop((left, top, left + w, top + h))
        picture = picture.resize(size, Image.BILINEAR)
    flip = options.get("flip", 0)
    if uniform(key, 0) < (0.5 if flip is True else flip):
        picture = ImageOps.mirror(picture)
    return np.atleast_3d(np.asarray(picture))
