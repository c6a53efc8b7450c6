"""The native half of the CUDA path. PyTorch's own kernels cannot run on the emulator."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from roundel_torch import _native
from roundel_torch._calls import Call

driver, timeout, id = ctypes.CDLL("libcuda.so.1"), timedelta(seconds=100), _native.unique_id()


def run(rank):
    context, stream, address = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64()
    values = (ctypes.c_float * 4)(1, 2, 3, rank + 1)
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), rank) == 0
    assert driver.cuCtxSetCurrent(context) == driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
    assert (
        driver.cuMemAlloc_v2(ctypes.byref(address), 16) == driver.cuMemcpyHtoDAsync_v2(address, values, 16, stream) == 0
    )
    native, data = _native.Rank(id, rank, 2, timeout, rank), (address.value, 12)
    native.run([Call("all_reduce", "float", data, data, 0, "PREMUL_SUM", address.value + 12)], stream.value, timeout)
    assert driver.cuMemcpyDtoHAsync_v2(values, address, 16, stream) == driver.cuStreamSynchronize(stream) == 0
    native.destroy()
    return values[:3]


with ThreadPoolExecutor(2) as pool:
    assert list(pool.map(run, range(2))) == [[3, 6, 9]] * 2
