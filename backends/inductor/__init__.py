"""Compiling each stage with `torch.compile`."""

from .backend import Inductor

__all__ = ["Inductor"]
