"""Calls as events of PyTorch's profiler."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch._C._autograd import _record_function_with_args_enter
from torch.futures import Future

from ._work import Work

# The profiler takes an event for asynchronous, as other backends' are, only if another thread ends it.
_ENDER = ThreadPoolExecutor(1, "roundel-profiler")


def profiled(name: str, tensors: Sequence[Tensor], start: Callable[[], Work]) -> Work:
    """Starts a call as an event, which lasts until its work has ended."""
    ended: Future[None] = Future()
    event = _record_function_with_args_enter(f"roundel:{name}", *tensors)
    with torch._C.DisableTorchFunctionSubclass():
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)

    def end() -> None:
        try:
            _ENDER.submit(ended.set_result, None).result()
        except RuntimeError:
            # Python is exiting, and has stopped that thread.
            ended.set_result(None)

    try:
        work = start()
    except BaseException:
        end()
        raise
    work.when_ended(end, is_first=True)
    return work
