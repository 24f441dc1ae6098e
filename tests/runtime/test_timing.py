import jax
import jax.numpy as jnp
import pytest
from target_runs import simulator_only

import mgpu

pytestmark = pytest.mark.filterwarnings("ignore:There is no GPU")
square = jax.jit(jnp.square)


def test_shapes_of_a_measurement():
    result, milliseconds = mgpu.profiler.measure(square)(jnp.full(4, 3.0))
    assert result.tolist() == [9] * 4 and milliseconds > 0
    _, runs = mgpu.profiler.measure(square, aggregate=False, iterations=3)(jnp.ones(4))
    assert [[type(field) for field in span] for spans in runs for span in spans] == [[str, float]] * 3


@simulator_only
def test_wall_time_is_called_that():
    with pytest.warns(UserWarning, match="wall time"):
        mgpu.profiler.measure(square)(1.0)


def test_misuse():
    with pytest.raises(ValueError, match="positive"):
        mgpu.profiler.measure(square, iterations=0)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(mgpu.profiler.measure(square))(1.0)
