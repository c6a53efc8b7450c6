"""The exceptions."""

from collections.abc import Callable
from typing import TypeVar

import roundel
import torch.distributed as dist

Result = TypeVar("Result")


class RoundelError(roundel.Error, dist.DistBackendError):
    """A failed call. Its message names the cause, and ranks by their number in the process group."""

    def __init__(self, message: str, kind: str = "Internal", culprit: int | None = None) -> None:
        # Programs know PyTorch's timeouts by these words.
        is_unsaid = kind == "Timeout" and "timed out" not in message
        super().__init__(f"{message}; the call timed out" if is_unsaid else message, kind, culprit)

    @staticmethod
    def late(ranks: list[int], deed: str) -> "RoundelError":
        names = ", ".join(f"rank {rank}" for rank in ranks)
        return RoundelError(f"{names} did not {deed}", "Timeout", ranks[0] if len(ranks) == 1 else None)


class ArgumentError(RoundelError, roundel.ArgumentError):
    """A wrong argument that only `roundel` could find. Like the others, it is a `ValueError`."""


def translated(call: Callable[[], Result]) -> Result:
    """Makes a call of `roundel`, whose errors PyTorch would not know for a backend's."""
    try:
        return call()
    except roundel.Error as error:
        kind = ArgumentError if isinstance(error, ValueError) else RoundelError
        raise kind(str(error), error.kind, error.culprit) from None
