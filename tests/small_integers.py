"""Inputs whose sums and products are exact, so that results can be compared bit for bit."""

import numpy as np


def integers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(np.float32).astype(dtype)
