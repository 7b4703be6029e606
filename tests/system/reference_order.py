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
    return permute_by_key(size, epoch_key(seed, 0, epoch), positions)


def permute_by_key(size, key, positions):
    keys = [at(key, r) for r in range(8)]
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


def mix_quotas(weights, epoch_size):
    total = 0.0
    for weight in weights:
        total += weight
    shares = [weight / total * epoch_size for weight in weights]
    quotas = [int(share) for share in shares]
    ranked = sorted((i for i, weight in enumerate(weights) if weight), key=lambda i: -(shares[i] % 1))
    for i in ranked[: epoch_size - sum(quotas)]:
        quotas[i] += 1
    return quotas


def mix_order(parts, quotas, *, epoch=0, shuffle=False, seed=0):
    """The sample at each position. `parts` has the indices, in the joined data, that each part may give."""
    drawn = []
    for number, (samples, quota) in enumerate(zip(parts, quotas, strict=True)):
        for offset in range(quota):
            turn, place = divmod(epoch * quota * shuffle + offset, len(samples))
            if shuffle:
                [place] = permute_by_key(len(samples), at(epoch_key(seed, 2, turn), number), [place])
            drawn.append(samples[place])
    return epoch_order(None, epoch=epoch, shuffle=shuffle, seed=seed, subset=drawn)
