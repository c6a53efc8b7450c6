"""Roundel's backend for ``torch.distributed``: ``init_process_group("roundel")``."""

import torch.distributed as dist

from . import _version  # noqa: F401
from ._error import RoundelError
from ._fused import all_reduce_add_layer_norm, all_reduce_add_rms_norm
from ._group import communicator
from ._making import create, prepare_for_shrinking

__all__ = ["RoundelError", "all_reduce_add_layer_norm", "all_reduce_add_rms_norm", "communicator", "register"]


def register() -> None:
    """Makes the backend known. Importing this package does so, and PyTorch imports it by name."""
    if "roundel" not in dist.Backend.backend_list:
        dist.Backend.register_backend("roundel", create, extended_api=True, devices=["cpu", "cuda"])
        prepare_for_shrinking()


register()
