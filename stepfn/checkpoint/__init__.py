"""Saving and loading states."""
