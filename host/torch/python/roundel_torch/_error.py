"""The one exception."""

import torch.distributed as dist


class RoundelError(dist.DistBackendError):
    """A failed call. Its message names the cause, and ranks by their number in the process group."""

    def __init__(self, message: str, kind: str = "Internal", culprit: int | None = None) -> None:
        super().__init__(message)
        #: InvalidArgument, Mismatch, Aborted, PeerLost, Timeout, System or Internal.
        self.kind = kind
        #: The one rank that caused it, where there is one.
        self.culprit = culprit

    @staticmethod
    def late(ranks: list[int], deed: str) -> "RoundelError":
        names = ", ".join(f"rank {rank}" for rank in ranks)
        return RoundelError(f"{names} did not {deed}", "Timeout", ranks[0] if len(ranks) == 1 else None)
