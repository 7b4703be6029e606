"""A framework on the bare CUDA driver, so that a Loader can deliver to a simulated GPU. Batches come back as
NumPy arrays."""

import contextlib
import ctypes
import math
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
from loaderd import _gpu, _numpy
from loaderd._framework import Framework, Shard


def call(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


@contextlib.contextmanager
def context(ordinal):
    handle = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(handle), ordinal)
    call("cuCtxPushCurrent_v2", handle)
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", byref(handle))
        call("cuDevicePrimaryCtxRelease_v2", ordinal)


@contextlib.contextmanager
def memory_taken(left_bytes):
    free, total, address = c_size_t(), c_size_t(), c_uint64()
    call("cuInit", 0)
    with context(0):
        call("cuMemGetInfo_v2", byref(free), byref(total))
        call("cuMemAlloc_v2", byref(address), c_size_t(free.value - left_bytes))
        try:
            yield
        finally:
            call("cuMemFree_v2", address)


def download(address, shape, dtype):
    array = np.empty(shape, dtype)
    call("cuMemcpyDtoHAsync_v2", c_void_p(array.ctypes.data), c_uint64(address), c_size_t(array.nbytes), None)
    call("cuStreamSynchronize", None)
    return array


class _Shard(Shard):
    def view(self, lease, address, shape, field):
        return address, shape

    def copy(self, views):
        with context(self.ordinal):
            return [self._copy(*view, field) for view, field in zip(views, self.fields, strict=True)]

    def _copy(self, address, shape, field):
        if field.plain:
            return download(address, shape, field.dtype)
        kernel, dtype, target = _gpu.converter(field, self.ordinal), _numpy.find_dtype(field.cast), c_uint64()
        assert kernel.suits(math.prod(shape))
        call("cuMemAlloc_v2", byref(target), c_size_t(math.prod(shape) * dtype.itemsize))
        kernel.run(address, target.value, math.prod(shape), 0)
        array = download(target.value, [shape[axis] for axis in field.axes or range(len(shape))], dtype)
        call("cuMemFree_v2", target)
        return array


class Adapter(Framework):
    name = "driver"
    has_dtype = _numpy.Adapter.has_dtype

    def default_device(self):
        return "cuda"

    def current_gpu(self):
        return 0

    def shard(self, index, ordinal, fields):
        return _Shard(ordinal, fields)
