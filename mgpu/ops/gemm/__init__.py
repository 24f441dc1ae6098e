"""Matrix products. Read `hopper.py` or `blackwell.py` first: each joins a scheduler, a main loop and an epilogue."""
