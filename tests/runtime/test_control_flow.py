import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_integers import integers
from small_kernels import X, adder, array, kernel, load, tma_scaler
from target_runs import checked

import mgpu


@pytest.mark.parametrize("batched", [False, True])
def test_scan_while_and_cond(batched):
    def program(add, x):
        x, history = jax.lax.scan(lambda x, _: (add(x), x[0]), x, length=3)
        x = jax.lax.while_loop(lambda x: x[0] < 6, add, x)
        return jax.lax.cond(x[0] > 6, add, jnp.negative, x), history

    def run(add):
        function = jax.tree_util.Partial(program, jax.tree_util.Partial(add))
        return jax.jit(jax.vmap(function))(np.stack([X, X + 5])) if batched else jax.jit(function)(X)

    jax.tree.map(assert_array_equal, run(adder()), run(lambda x: x + 1))


def test_a_custom_rule_under_checkpoint_scan_and_vmap():
    multiply = kernel(lambda ctx, x, y, out, _: (load(x) * load(y)).store_untiled(out), (X, X), X)
    square = jax.custom_vjp(lambda x: multiply(x, x))
    square.defvjp(lambda x: (square(x), x), lambda x, cotangent: (multiply(2 * x, cotangent),))

    def fourth_power(x):
        return jax.lax.scan(lambda x, _: (jax.checkpoint(square)(x), None), x, length=2)[0].sum()

    x = integers(2, 128)
    assert_array_equal(jax.jit(jax.vmap(jax.grad(fourth_power)))(x), 4 * x**3)


def test_without_a_rule_the_error_shows_one():
    add = adder()
    with pytest.raises(NotImplementedError, match=r"(?s)test_control_flow.py:\d+: .*jax.custom_vjp.*defvjp"):
        jax.grad(lambda x: add(x).sum())(X)
    assert jax.grad(lambda s: (add(X) * s).sum())(1.0) == (X + 1).sum()


def test_a_donated_in_out_is_not_copied():
    increment = kernel(lambda ctx, x, _: (load(x) + 1.0).store_untiled(x), (), (), inout_shape=X)
    step = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: increment(x)[0], x), donate_argnums=0)
    x = jnp.zeros(128) + 1
    address = x.unsafe_buffer_pointer()
    assert not any("f32[128]" in line and " copy(" in line for line in step.lower(x).compile().as_text().splitlines())
    result = step(x)
    assert x.is_deleted() and result.unsafe_buffer_pointer() == address
    assert_array_equal(result, 4)


def test_empty_arrays():
    def body(ctx, nothing, x, none_out, out, _):
        load(x).store_untiled(out)

    empty = np.zeros((0, 4), np.float32)
    none, copy = checked(kernel(body, (empty, X), (empty, X), mgpu.Workspace((0,), np.int32)), empty, X)
    assert none.shape == (0, 4)
    assert_array_equal(copy, X)
    assert kernel(lambda *_: None, empty, array(0))(empty).shape == (0,)


def test_between_xlas_ops_in_a_graph_on_fresh_buffers():
    scale = tma_scaler()

    def program(x, a):
        for _ in range(3):
            x, a = jnp.flip(scale(x + 1, 2.0)), mgpu.ops.matmul(a, jnp.eye(64, dtype=a.dtype)[::-1]) + 1
        return x, a

    compiled = jax.jit(program, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    inputs = [jax.device_put((integers(16, 32, seed=i), integers(64, 64, dtype=np.float16, seed=i))) for i in range(3)]
    for (x, a), results in zip(inputs, [compiled(*pair) for pair in inputs], strict=True):
        jax.tree.map(assert_array_equal, results, (np.flip(8 * x + 14), a[:, ::-1] + 3))
