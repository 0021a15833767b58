"""Replaying a whole step as one CUDA graph."""

from .backend import CudaGraphs

__all__ = ["CudaGraphs"]
