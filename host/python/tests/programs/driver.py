"""The least of a GPU library, on the driver alone."""

import ctypes
import os
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p

os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
library = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    status = getattr(library, name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def make(name, *arguments):
    call(name, byref(made := c_void_p()), *arguments)
    return made


call("cuInit", 0)
GPUS = make("cuDeviceGetCount").value
CONTEXTS = {}


def use(gpu):
    if gpu not in CONTEXTS:
        CONTEXTS[gpu] = make("cuDevicePrimaryCtxRetain", gpu)
    call("cuCtxSetCurrent", CONTEXTS[gpu])


class Stream:
    def __init__(self, gpu, handle=None):
        use(gpu)
        self.gpu, self.handle = gpu, make("cuStreamCreate", 1) if handle is None else c_void_p(handle)

    def __cuda_stream__(self):
        return 0, self.handle.value

    def call(self, name, *arguments):
        use(self.gpu)
        call(name, self.handle, *arguments)

    def query(self):
        use(self.gpu)
        return library.cuStreamQuery(self.handle) == 0

    @contextmanager
    def capture(self):
        """Gives a function that will launch the graph."""
        self.call("cuStreamBeginCapture_v2", 2)
        yield lambda: (use(self.gpu), call("cuGraphLaunch", instance, self.handle))
        self.call("cuStreamEndCapture", byref(graph := c_void_p()))
        instance = make("cuGraphInstantiateWithFlags", graph, c_size_t(0))


class Floats:
    """An array whose library works on one stream. Its memory is never freed."""

    def __init__(self, stream, count, address=None):
        use(stream.gpu)
        self.stream, self.count, self.bytes = stream, count, c_size_t(4 * count)
        self.address = make("cuMemAlloc_v2", self.bytes) if address is None else c_void_p(address)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (count,),
            "typestr": "<f4",
            "data": (self.address.value, False),
            "stream": stream.handle.value,
        }

    def fill(self, value):
        use(self.stream.gpu)
        host = (ctypes.c_float * self.count)(*[value] * self.count)
        call("cuMemcpyHtoDAsync_v2", self.address, host, self.bytes, self.stream.handle)
        return self

    def values(self):
        """The different values that it holds once its stream has come this far."""
        use(self.stream.gpu)
        host = (ctypes.c_float * self.count)()
        call("cuMemcpyDtoHAsync_v2", host, self.address, self.bytes, self.stream.handle)
        self.stream.call("cuStreamSynchronize")
        return set(host)
