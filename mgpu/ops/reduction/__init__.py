"""Reductions of whole arrays."""
