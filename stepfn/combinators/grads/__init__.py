"""Combinators of gradient functions: `(state, batch) -> Grads`."""
