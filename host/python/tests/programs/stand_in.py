"""Stands in for PyTorch's CUDA tensors and streams on the emulator, which cannot run PyTorch's kernels.

A tensor here is one on the CPU that says it is on a GPU, and lends memory there. No operator works on it.
"""

import os
from contextlib import contextmanager

import driver
import torch
from roundel_torch._group import ProcessGroupRoundel

GPU = int(os.environ["LOCAL_RANK"]) % driver.GPUS
DEVICE = torch.device("cuda", GPU)


class Event:
    def __init__(self, stream):
        self.handle = driver.make("cuEventCreate", 2)
        driver.call("cuEventRecord", self.handle, stream.handle)

    def query(self):
        return driver.library.cuEventQuery(self.handle) == 0


class Stream(driver.Stream):
    def __init__(self, handle=None, device=DEVICE):
        super().__init__(GPU, handle)
        self.cuda_stream, self.device = self.handle.value, device

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.call("cuStreamWaitEvent", event.handle, 0)


current = [Stream()]


@contextmanager
def on_stream(stream):
    current.append(stream)
    try:
        yield
    finally:
        current.pop()


class Tensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    __dlpack_c_exchange_api__ = None
    is_cuda, is_cpu, device = True, False, DEVICE

    def floats(self):
        return driver.Floats(current[-1], self.numel(), self.address)

    @property
    def __cuda_array_interface__(self):
        return self.floats().__cuda_array_interface__


def full(count, value):
    tensor = torch.empty(count).as_subclass(Tensor)
    tensor.address = driver.Floats(current[-1], count).fill(value).address.value
    return tensor


def values(tensor):
    return tensor.floats().values()


def capture():
    return current[-1].capture()


torch.cuda.current_stream = lambda device=None: current[-1]
torch.cuda.stream, torch.cuda.ExternalStream = on_stream, Stream
# The dispatcher would choose the CPU's backend, which makes no batches.
ProcessGroupRoundel.send = lambda group, *arguments: group._get_backend(DEVICE).send(*arguments)
ProcessGroupRoundel.recv = lambda group, *arguments: group._get_backend(DEVICE).recv(*arguments)
