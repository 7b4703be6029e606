"""Makes picture files and class folders for tests."""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image


def photo(seed, width, height):
    """Patches of colour with grain, so that a crop that is one pixel off shows."""
    rng = np.random.default_rng(seed)
    patches = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((width, height))
    return Image.fromarray(
        (patches + rng.integers(-30, 30, (height, width, 3))).clip(0, 255).astype(np.uint8)
    )


def encode(picture, format="JPEG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def class_folder(ctl, files):
    """A new folder with one class, whose samples are these bytes or paths in order, all named .JPEG."""
    folder = Path(tempfile.mkdtemp(dir=ctl.folder))
    (folder / "class").mkdir()
    for number, file in enumerate(files):
        path = folder / "class" / f"{number:04}.JPEG"
        if isinstance(file, bytes):
            path.write_bytes(file)
        else:
            path.symlink_to(file)
    return str(folder)


def image_spec(folder, options):
    return {"data": folder, "fields": {"image": {"image": options}}, "batch_size": 4, "prefetch": 2}
