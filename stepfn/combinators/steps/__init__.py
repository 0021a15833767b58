"""Combinators of steps: `(state, batch) -> (state, metrics)`."""
