"""The backend that compiles nothing."""

from stepfn import Backend


class Eager(Backend):
    """Runs every stage as it is written. The other backends must agree with it."""
