import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = pytest.mark.parametrize("kinds", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)], ids=str)


def make_mesh(kinds):
    return jax.make_mesh((2, 4), ("data", "model"), kinds)


def place(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def collectives_of(compiled):
    return set(re.findall(r" (all-\w+(?:-all)?|collective-permute|reduce-scatter)(?:-start)?\(", compiled.as_text()))


def run(function, *args):
    """Returns the results, and the collectives that they took."""
    compiled = jax.jit(function).lower(*args).compile()
    return jax.tree.map(np.asarray, compiled(*args)), collectives_of(compiled)
