"""Refuses a PyTorch whose `Backend` cannot be subclassed in Python."""

import torch

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 14):
    raise ImportError(
        f"roundel_torch needs PyTorch 2.14 or later, and this is {torch.__version__}: "
        "run `pip install --upgrade 'torch>=2.14'`"
    )
