"""`mgpu timeline`: which of a block's roles waits on which."""
