"""Moves a batch that the consumer made itself to a device, with the same result as a worker's batch has."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ._framework import GPU_TYPES
from ._packing import is_dense, join, split

_LEAVES = (str, bytes, int, float, bool, type(None), np.ndarray)
_INLINE_BYTES = 16 << 10  # NVIDIA's driver takes so few with the call, and waits for nothing.


def _tensor_moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A larger copy from pageable memory would wait for all that the stream has queued."""
    if device.type in GPU_TYPES and is_dense(tensor):
        if torch.version.cuda and tensor.nbytes <= _INLINE_BYTES and not tensor.is_pinned():
            return tensor.to(device, non_blocking=True)
        # Tensor.pin_memory refuses an expanded tensor, and does not copy a pinned one, which may be reused.
        pinned = torch.empty_like(tensor, device="cpu", pin_memory=True, requires_grad=False).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    return tensor.to(device)


def moved(value: Any, device: torch.device) -> Any:
    kind = type(value)
    if kind is torch.Tensor:
        return _tensor_moved(value, device)
    if kind in _LEAVES:
        return value
    if kind is dict:
        return {key: moved(part, device) for key, part in value.items()}
    if kind is list or kind is tuple:
        return kind([moved(part, device) for part in value])
    try:
        structure, tensors = split(value)
    except Exception:  # Without workers nothing needs to be picklable.
        return value.to(device) if isinstance(value, torch.Tensor) else value
    return (
        join(structure, [_tensor_moved(tensor, device) for tensor in tensors], device) if tensors else value
    )
