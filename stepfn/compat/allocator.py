"""Keeping the C library from handing a step's memory back to the system."""

import functools

import torch


@functools.cache
def keep_freed_memory() -> None:
    """glibc keeps free memory up to twice the largest block it has seen freed, of at most 32 MiB.

    A step frees all that it took, and to fault that in again can cost a quarter of the next one.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")  # never touched, and freed at once
