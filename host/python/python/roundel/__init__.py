"""Collectives on the arrays of any library, on the CPU or on GPUs. Start with `Communicator`."""

from ._error import ArgumentError, Error
from ._native import Communicator, Epilogue, Group, Overlap, Plan, Registration, SharedArray, View, unique_id

__all__ = [
    "ArgumentError",
    "Communicator",
    "Epilogue",
    "Error",
    "Group",
    "Overlap",
    "Plan",
    "Registration",
    "SharedArray",
    "View",
    "unique_id",
]
