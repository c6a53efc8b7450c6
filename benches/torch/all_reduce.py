"""Times an f32 all-reduce through torch.distributed, with Roundel and Gloo taking turns."""

import statistics
import time

import torch
import torch.distributed as dist

ROUNDS = 12
SECONDS_PER_TURN = 0.05


def microseconds(tensor: torch.Tensor, group: dist.ProcessGroup, calls: int) -> float:
    dist.barrier(group)
    started = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    slowest = torch.tensor((time.perf_counter() - started) / calls * 1e6)
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
    return slowest.item()


def quartiles(size: int, groups: list[dist.ProcessGroup]) -> list[list[float]]:
    tensor, turns = torch.empty(size // 4), []
    for group in groups:
        tensor.fill_(dist.get_rank() + 1)
        dist.all_reduce(tensor, group=group)
        if not bool((tensor == 3).all()):
            raise SystemExit(f"{dist.get_backend(group)} gave a wrong sum of {size} bytes")
        # Zeros stay finite however often they are summed.
        turns.append((group, max(2, int(SECONDS_PER_TURN * 1e6 / microseconds(tensor.zero_(), group, 2)))))
    rounds = [[microseconds(tensor, group, calls) for group, calls in turns] for _ in range(ROUNDS)]
    return [statistics.quantiles(times) for times in zip(*rounds, strict=True)]


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    dist.init_process_group("gloo")
    groups = [dist.new_group(backend=backend) for backend in ("roundel", "gloo")]
    report("| Bytes | Roundel | Gloo | Ratio | Q3 ours | Q3 Gloo | Q3 ratio |\n" + "| --: " * 7 + "|")
    ratios = []
    for size in (8 << shift for shift in range(25)):
        ours, theirs = quartiles(size, groups)
        cells = [f"{ours[at]:.1f} | {theirs[at]:.1f} | {theirs[at] / ours[at]:.2f}" for at in (0, 2)]
        report(f"| {size} | {' | '.join(cells)} |")
        ratios.append(theirs[0] / ours[0])
    report(f"The least ratio is {min(ratios):.2f}, and the geometric mean {statistics.geometric_mean(ratios):.2f}.")
    dist.destroy_process_group()


main()
