"""Running a step as one XLA graph."""

from .backend import Xla

__all__ = ["Xla"]
