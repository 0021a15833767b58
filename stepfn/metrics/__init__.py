"""Metrics, and how they are merged."""
