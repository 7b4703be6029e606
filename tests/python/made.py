"""Datasets whose samples come from a function."""

import loaderd
import numpy as np


class Made:
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def load(count, make, **options):
    return loaderd.Loader(Made(count, make), **{"framework": "numpy", **options})


def joined(batches):
    """Each field over all the batches."""
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def epoch(count, make, **options):
    with load(count, make, **options) as loader:
        return joined(loader)
