"""The order, the tails and the subset's fingerprint as docs/order.md describes them, in plain Python."""

from typing import NamedTuple

import numpy as np

WORD = 2**64


def mix(x):
    x %= WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def at(key, n):
    return mix(key + (n + 1) * 0x9E3779B97F4A7C15)


def epoch_key(seed, use, epoch):
    return at(at(at(seed, 0), use), epoch)


def row_key(seed, epoch, position):
    return at(epoch_key(seed, 1, epoch), position)


def permute(size, seed, epoch, positions):
    """The place that the shuffle gives each of the positions."""
    keys = [at(epoch_key(seed, 0, epoch), r) for r in range(8)]
    domain = max(size, 256)
    lows = 2 ** (((domain - 1).bit_length() + 1) // 2)
    highs = -(-domain // lows)

    def walk(x):
        while True:
            high, low = divmod(x, lows)
            for r in (0, 2, 4, 6):
                high = (high + (mix(keys[r] + low) >> 32) * highs // 2**32) % highs
                low = (low + mix(keys[r + 1] + high)) % lows
            x = high * lows + low
            if x < size:
                return x

    return [walk(position) for position in positions]


def subset_fingerprint(indices):
    runs = []
    for index in map(int, indices):
        if runs and sum(runs[-1]) == index:
            runs[-1][1] += 1
        else:
            runs.append([index, 1])
    result = 0
    for start, length in runs:
        result = at(at(result, start), length)
    return result


def epoch_order(samples, *, epoch=0, shuffle=False, seed=0, subset=None):
    """The sample at each position. `subset` is a tuple (start, stop), or a list or array of indices."""
    if subset is None:
        subset = (0, samples)
    picked = np.asarray(range(*subset) if isinstance(subset, tuple) else subset, dtype=np.int64)
    return picked[permute(len(picked), seed, epoch, range(len(picked)))] if shuffle else picked


class Slice(NamedTuple):
    indices: np.ndarray
    valid: np.ndarray


class Step(NamedTuple):
    number: int
    position: int
    global_valid: int
    slices: list

    @property
    def valid_indices(self):
        return np.concatenate([part.indices[part.valid] for part in self.slices])


def epoch_steps(order, *, global_batch_size, rank=0, world=1, slices=1, tail="keep", position=0):
    """What one rank gets of `order`, from `position` to the end of the epoch."""
    steps = []
    for start in range(position, len(order), global_batch_size):
        taken = np.asarray(order[start : start + global_batch_size])
        if tail == "drop" and len(taken) < global_batch_size:
            break
        ranks = [np.array_split(part, slices) for part in np.array_split(taken, world)]
        first = sum(len(share) for lower in ranks[:rank] for share in lower)
        parts = []
        for share in ranks[rank]:
            sizes = {"pad": global_batch_size // (world * slices), "uneven": len(share)}
            rows = np.arange(sizes.get(tail, len(ranks[0][0])))
            parts.append(Slice(taken.take(first + rows, mode="wrap"), rows < len(share)))
            first += len(share)
        steps.append(Step(-(-start // global_batch_size), start, len(taken), parts))
    return steps
