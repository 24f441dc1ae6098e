"""Kernels that reduce along the last axis, and read each row from memory once."""
