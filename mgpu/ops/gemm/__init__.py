"""Matrix multiplication. Read `hopper.py` first: it puts the scheduler, the main loop and the epilogue together."""
