"""Reducing gradients over ranks, and sharding a state."""
