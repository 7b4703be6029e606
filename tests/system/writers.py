"""Writes tars, token files and class folders for the tests of formats."""

import io
import json
import struct
import tarfile

import numpy as np

MEGATRON_DTYPES = ["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"]


def write_tar(path, members, **options):
    """`members` is a dict or a list of pairs, of names and bytes."""
    with tarfile.open(path, "w", **options) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_megatron(prefix, documents, dtype="uint16"):
    """Each document is a list of sequences."""
    sequences = [np.asarray(sequence, dtype) for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = struct.pack(
        "<9sQBQQ", b"MMIDIDX", 1, MEGATRON_DTYPES.index(dtype) + 1, len(lengths), len(bounds)
    )
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + bounds.tobytes())
    prefix.with_suffix(".bin").write_bytes(b"".join(sequence.tobytes() for sequence in sequences))


def write_llmc(path, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = (20240520, 1, len(tokens)) if tokens.itemsize == 2 else (20240801, 7, len(tokens))
    path.write_bytes(header.tobytes() + tokens.tobytes())


def write_safetensors(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def write_files(root, names):
    """Each file holds its own name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def as_bytes(data, *names, length=300, **spec):
    """A spec that delivers these fields undecoded."""
    return {"data": data, "fields": {name: {"length": length} for name in names}, "batch_size": 16} | spec


def unpadded(dump, name):
    return [row[:length].tobytes() for row, length in zip(dump[name], dump[f"{name}_length"], strict=True)]


def assert_mentions(message, *words):
    assert all(word in message for word in words), message
