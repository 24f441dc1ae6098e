"""Attention that never holds a whole matrix of scores."""
