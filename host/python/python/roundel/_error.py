"""The exceptions."""


class Error(RuntimeError):
    """A failed call. Its message names the cause."""

    def __init__(self, message: str, kind: str = "Internal", culprit: int | None = None) -> None:
        super().__init__(message)
        #: InvalidArgument, Mismatch, Aborted, PeerLost, Timeout, System or Internal.
        self.kind = kind
        #: The one rank that caused it, where there is one.
        self.culprit = culprit


class ArgumentError(Error, ValueError):
    """A wrong argument. Nothing was sent, and the communicator works on."""
