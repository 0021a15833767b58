"""Running a step as one XLA graph."""

from stepfn._backend_api import register_device_ops

from .backend import Xla
from .device_ops import XlaOps

__all__ = ["Xla"]

register_device_ops("xla", XlaOps())
