"""Times the direct all-reduce beside DeepSpeed's, and `dist.all_reduce` beside backends that do nothing."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import roundel_torch
import torch
import torch.distributed as dist
from deepspeed.ops.op_builder import ShareMemCommBuilder
from torch import Tensor
from torch._C._distributed_c10d import Backend

Call = Callable[[Tensor], object]

ROUNDS = 15
SIZES = [2_000, 7_000, 23_000, 77_000, 250_000, 830_000, 2_700_000, 9_100_000, 30_000_000]


class Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class Idle(Backend):
    def allreduce(self, tensors: Sequence[Tensor], opts: object) -> Done:
        return Done()


def microseconds(call: Call, tensor: Tensor, is_used: bool) -> float:
    """If it `is_used`, the input is rewritten before each call and the output read after it, as a program would."""
    calls, words = max(4, min(2000, 40_000_000 // tensor.nbytes)), tensor.view(torch.int32)
    dist.barrier()
    started = time.perf_counter()
    for _ in range(calls):
        if is_used:
            tensor.fill_(1)
        call(tensor)
        if is_used:
            words.max()
    slowest = torch.tensor((time.perf_counter() - started) / calls * 1e6)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def medians(calls: Sequence[Call], tensor: Tensor, is_used: bool = True) -> list[float]:
    """They take turns, and each round subtracts the time of the loop alone."""
    rounds = [[microseconds(call, tensor, is_used) for call in [id, *calls]] for _ in range(ROUNDS)]
    return [statistics.median(times[at + 1] - times[0] for times in rounds) for at in range(len(calls))]


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def race(calls: Sequence[Call], dtype: torch.dtype) -> None:
    ratios = []
    for size in SIZES:
        tensor = torch.empty(size // dtype.itemsize, dtype=dtype)
        for call in calls:
            call(tensor.fill_(dist.get_rank() + 1))
            if not bool((tensor == 3).all()):
                raise SystemExit(f"{call} gave a wrong sum of {size} bytes")
        ours, theirs = medians(calls, tensor)
        report(f"| {dtype} | {size} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |")
        ratios.append(theirs / ours)
    report(f"The least ratio is {min(ratios):.2f}, and the geometric mean {statistics.geometric_mean(ratios):.2f}.")


def main() -> None:
    dist.init_process_group("roundel")
    rank, direct = dist.get_rank(), roundel_torch.communicator().all_reduce
    ShareMemCommBuilder().load(verbose=False).initialize(2, rank)
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    report("| Type | Bytes | Roundel | DeepSpeed | Ratio |\n" + "| --: " * 5 + "|")
    for dtype in (torch.float32, torch.bfloat16):
        race([direct, torch.ops.deepspeed.inference_all_reduce_], dtype)

    dist.Backend.register_backend("idle", lambda _store, rank, size, _timeout: Idle(rank, size), devices=["cpu"])
    groups = [dist.new_group(backend=name) for name in ("roundel", "idle", "fake")]
    calls = [direct, *(partial(dist.all_reduce, group=group) for group in groups)]
    alone, ours, idle, fake = medians(calls, torch.zeros(SIZES[0] // 4), is_used=False)
    report(f"dist.all_reduce adds {ours - alone:.2f} µs to the direct call.")
    report(f"A backend that does nothing takes {idle:.2f} µs in Python, and PyTorch's own in C++ {fake:.2f}.")
    # The others have nothing to shut down with.
    os._exit(0)


main()
