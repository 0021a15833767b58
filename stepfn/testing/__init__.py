"""Property-test your own step, optimizer or backend against stepfn's laws."""

from stepfn.testing._autocast import check_autocast
from stepfn.testing._check import (
    check_backends_agree,
    check_donation,
    check_faithful,
    check_pure,
    check_randomness,
    check_resumable,
    check_skip,
    check_split_invariant,
    check_stable,
    check_step,
)
from stepfn.testing._compare import LawError, assert_no_compilation
from stepfn.testing._machine import check_backend, check_optimizer
from stepfn.testing._strategies import batches_like, masks, poisoned, splits

__all__ = [
    "LawError",
    "assert_no_compilation",
    "batches_like",
    "check_autocast",
    "check_backend",
    "check_backends_agree",
    "check_donation",
    "check_faithful",
    "check_optimizer",
    "check_pure",
    "check_randomness",
    "check_resumable",
    "check_skip",
    "check_split_invariant",
    "check_stable",
    "check_step",
    "masks",
    "poisoned",
    "splits",
]
