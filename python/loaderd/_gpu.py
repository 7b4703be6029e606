"""Loads libloaderd-decoder.so on demand, with NVRTC: the JPEG decoder, and the kernel that converts a batch.
decoder/exports.h describes the calls."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ._transform import Field

_CAST_NUMBERS = {"uint8": 0, "float16": 1, "bfloat16": 2, "float32": 3}
_MOST_CHANNELS = 4
_MOST_ELEMENTS = 2**31
# Compiling takes a few tenths of a second, which smaller batches would never win back.
_LEAST_ELEMENTS = 2**20


class Missing(RuntimeError):
    """NVRTC or the driver, or one that is recent enough."""


class _Error(ctypes.Structure):
    _fields_ = [("code", ctypes.c_int), ("text", ctypes.c_char * 2048)]


class _ConvertJob(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_uint64) for name in ("source", "target")),
        *((name, ctypes.c_uint) for name in ("elements", "channels", "plane_elements", "type", "fused")),
        *((name, ctypes.c_float * _MOST_CHANNELS) for name in ("scale", "shift")),
    ]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(__file__).with_name("libloaderd-decoder.so")))


def _call(name: str, *arguments: object) -> None:
    error = _Error()
    if getattr(_library(), f"loaderd_decoder_{name}")(*arguments, ctypes.byref(error)):
        raise RuntimeError(error.text.decode())


def _driver_major() -> int:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        raise Missing("the NVIDIA driver is missing; install it") from error
    return version.value // 1000


def _candidates(major: int) -> Iterator[str]:
    """A copy that is loaded already or that the system knows, then the wheel's, then the toolkit's."""
    yield (file := f"libnvrtc.so.{major}")
    wheels = importlib.util.find_spec("nvidia")
    for folder in wheels and wheels.submodule_search_locations or ():
        yield f"{folder}/{'cu13' if major == 13 else 'cuda_nvrtc'}/lib/{file}"
    yield f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/lib64/{file}"


@functools.cache
def _use_nvrtc() -> None:
    newest = min(_driver_major(), 13)
    for major in range(newest, 11, -1):
        for path in _candidates(major):
            with contextlib.suppress(OSError, RuntimeError):
                handle = ctypes.CDLL(path)._handle
                if "/" in path:  # It opens these by their names alone.
                    for builtins in Path(path).parent.glob(f"libnvrtc-builtins.so.{major}.*"):
                        ctypes.CDLL(str(builtins))
                return _call("use_nvrtc", ctypes.c_void_p(handle))
    remedy = "pip install 'loaderd[nvrtc]'" if newest == 13 else "pip install nvidia-cuda-nvrtc-cu12"
    raise Missing(
        f"libnvrtc is missing or too old; {remedy if newest >= 12 else 'install driver 525 or later'}"
    )


def decoder() -> int:
    """The address of the decoder_ops. Raises Missing."""
    _use_nvrtc()
    return ctypes.addressof(ctypes.c_char.in_dll(_library(), "loaderd_decoder_ops"))


@functools.cache
def _has_kernels(ordinal: int) -> bool:
    try:
        _use_nvrtc()
        _call("prepare", ordinal)
    except RuntimeError:
        return False
    return True


class Converter:
    """Makes a field's copy with one kernel, several times as fast as a framework's general ones."""

    def __init__(self, job: _ConvertJob, ordinal: int) -> None:
        self._job, self._ordinal = job, ordinal

    def suits(self, elements: int) -> bool:
        return _LEAST_ELEMENTS <= elements <= _MOST_ELEMENTS and _has_kernels(self._ordinal)

    def run(self, source: int, target: int, elements: int, cu_stream: int) -> None:
        """From the ring's rows to a new array in C order."""
        job = _ConvertJob.from_buffer_copy(self._job)
        job.source, job.target, job.elements = source, target, elements
        _call("convert", self._ordinal, ctypes.byref(job), ctypes.c_void_p(cu_stream))


def converter(field: Field, ordinal: int, fused: bool = False) -> Converter | None:
    """One for bytes with their channels last, as images have them. It gives the same bits as the framework's
    own kernels, if `fused` tells whether those multiply and add with one rounding."""
    if field.plain or field.form != "fixed" or field.dtype != "uint8" or field.cast not in _CAST_NUMBERS:
        return None
    scale, shift = (1, 0) if field.scale is None or field.shift is None else (field.scale, field.shift)
    channels = field.shape[-1] if field.axes or np.size(scale) > 1 else 1
    channels_first = not field.axes and np.ndim(scale) > 1
    if channels_first or not 0 < channels <= _MOST_CHANNELS:
        return None
    job = _ConvertJob(channels=channels, type=_CAST_NUMBERS[field.cast], fused=fused)
    job.plane_elements = math.prod(field.shape[-3:-1]) if field.axes else 0
    job.scale[:channels], job.shift[:channels] = (
        np.resize(part, channels).tolist() for part in (scale, shift)
    )
    return Converter(job, ordinal)
