"""`mgpu layout`: pictures of layouts, their conversions and their bank conflicts."""
