"""Fine-tunes distilgpt2 on this manual with DDP, once on each backend, and compares losses and step times."""

import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
BACKENDS = ("roundel", "gloo")
STEPS, TOKENS = 20, 64
# DDP rebuilds its buckets in the second step.
WARM_UP = 2


class Trainer:
    def __init__(self, backend: str) -> None:
        model = AutoModelForCausalLM.from_pretrained(MODEL).train()
        self.model = DistributedDataParallel(model, process_group=dist.new_group(backend=backend))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 5e-5, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: torch.Tensor) -> None:
        # Both backends get the same dropout.
        torch.manual_seed(len(self.losses))
        dist.barrier()
        started = time.perf_counter()
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds.append(time.perf_counter() - started)
        self.losses.append(loss.item())


def main() -> None:
    dist.init_process_group("gloo")
    text = (Path(__file__).parents[2] / "docs/language.md").read_text()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    trainers = [Trainer(backend) for backend in BACKENDS]
    for batch in tokens.split(TOKENS)[dist.get_rank() :: 2][:STEPS]:
        for trainer in trainers:
            trainer.step(batch[None])
    ours, theirs = trainers
    if ours.losses != theirs.losses:
        raise SystemExit(f"rank {dist.get_rank()}'s losses differ: {ours.losses} and {theirs.losses}")
    if dist.get_rank() == 0:
        print(f"All {len(ours.losses)} losses are Gloo's, bit for bit: {ours.losses[0]:.4f} to {ours.losses[-1]:.4f}.")
        for backend, trainer in zip(BACKENDS, trainers, strict=True):
            print(f"{backend}: the median step takes {statistics.median(trainer.seconds[WARM_UP:]):.3f} s")
    dist.destroy_process_group()


main()
