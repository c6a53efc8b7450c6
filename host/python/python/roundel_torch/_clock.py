"""Timeouts that count only the time for which this process runs.

A scheduler or a sleeping laptop can stop a whole job for longer than any timeout, and nobody is late for that.
"""

import time
from collections.abc import Callable

SECONDS_PER_SLICE = 0.05


def wait_for(attempt: Callable[[float], object], seconds: float) -> bool:
    """Calls `attempt`, which may block for the seconds that it is given, until it succeeds or the time is up."""
    left, last = seconds, time.monotonic()
    while not attempt(max(min(left, SECONDS_PER_SLICE), 0)):
        if left <= 0:
            return False
        # A slice that took far longer than it should has spanned a stop.
        now = time.monotonic()
        left, last = left - min(now - last, 4 * SECONDS_PER_SLICE), now
    return True


def poll(is_done: Callable[[], object], seconds: float) -> bool:
    """Like `wait_for`, for a condition that cannot be awaited. It asks less often as the wait grows."""
    started = time.monotonic()

    def attempt(longest: float) -> bool:
        if is_done():
            return True
        time.sleep(min((time.monotonic() - started) / 8, longest))
        return False

    return wait_for(attempt, seconds)
