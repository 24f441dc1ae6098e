"""Kernels and `partitioned` under each kind of mesh axis."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import AUTO, EXPLICIT, KINDS, make_mesh, place, run
from numpy.testing import assert_array_equal
from small_integers import integers
from small_kernels import X, adder, kernel, load

import mgpu


def product(x, y):
    """`x * y` for any two arrays that broadcast, with a gradient."""
    x, y = jnp.broadcast_arrays(x, y)

    def body(ctx, x, y, out, _):
        at = (mgpu.block_idx(),)
        mgpu.memref_store(mgpu.memref_load(x, at) * mgpu.memref_load(y, at), out, at)

    flat = x.ravel()
    multiply = jax.custom_vjp(kernel(body, (flat, flat), flat, grid=(flat.size, 1, 1), threads=1))
    multiply.defvjp(lambda x, y: (multiply(x, y), (x, y)), lambda xy, g: (multiply(g, xy[1]), multiply(g, xy[0])))
    return multiply(flat, y.ravel()).reshape(x.shape)


def dot(a, b):
    return product(a[..., None], b).sum(-2)


split_dot = mgpu.partitioned(dot, "... m k, k n -> ... m n")


def with_gradients(function):
    return lambda *args: (function(*args), jax.grad(lambda args: (function(*args) ** 2).sum())(args))


@KINDS
@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}])
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_kernel_in_shard_map(kinds, manual, check_vma):
    mesh, x = make_mesh(kinds), integers(2, 128)
    add = kernel(lambda ctx, x, y, out, _: (load(x) + load(y)).store_untiled(out), (X, X), X)

    @jax.shard_map(mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"), axis_names=manual, check_vma=check_vma)
    def shifted(x, y):
        return jax.lax.fori_loop(0, 2, lambda _, x: jax.vmap(add, (0, None))(x, y), x)

    assert_array_equal(jax.jit(shifted)(place(mesh, x, "data"), X), x + 2 * X)


def test_a_result_differs_between_devices_if_an_operand_does():
    mesh = make_mesh((AUTO, AUTO))
    with pytest.raises(ValueError, match="replicat"):
        jax.shard_map(adder(), mesh=mesh, in_specs=P("data"), out_specs=P())(np.tile(X, 2))
    assert_array_equal(jax.shard_map(adder(), mesh=mesh, in_specs=P(), out_specs=P())(X), X + 1)


@KINDS
def test_a_plain_kernel_gets_whole_arrays(kinds):
    x = place(make_mesh(kinds), X, ("data", "model"))
    assert_array_equal(jax.jit(lambda x: adder()(x) + x)(x), 2 * X + 1)


@KINDS
@pytest.mark.parametrize("scratch", [(), (mgpu.Semaphore(), mgpu.Semaphore())])
def test_a_kernel_without_outputs_runs_on_each_device(kinds, scratch, capfd):
    report = kernel(lambda ctx, x, _: mgpu.debug_print("last {}", mgpu.memref_load(x, (127,))), X, (), scratch)
    x = place(make_mesh(kinds), X, "data")
    jax.block_until_ready(jax.jit(lambda x: (report(x), -x))(x))
    jax.block_until_ready(jax.jit(lambda x: (report(x), -x), in_shardings=x.sharding)(X))
    jax.effects_barrier()
    assert capfd.readouterr().out.count("last 127") == 2 * 8


@KINDS
def test_a_mapped_kernel_splits_along_its_batch(kinds):
    x = integers(2, 4, 128)
    result, collectives = run(jax.vmap(jax.vmap(adder())), place(make_mesh(kinds), x, "data", "model"))
    assert_array_equal(result, x + 1)
    assert not collectives


@KINDS
@pytest.mark.parametrize(
    "a_spec, b_spec, expected",
    [
        ((None, "data"), (None, "model"), set()),
        (("data", None, "model"), ("model",), {"all-reduce"}),
        ((None, "model"), ("model",), {"all-gather"}),
    ],
)
def test_a_partitioned_function_and_its_gradient(kinds, a_spec, b_spec, expected):
    mesh, a, b = make_mesh(kinds), integers(2, 4, 8), integers(8, 4)
    placed = place(mesh, a, *a_spec), place(mesh, b, *b_spec)
    assert run(split_dot, *placed)[1] == expected
    with jax.set_mesh(mesh):
        results, collectives = run(with_gradients(split_dot), *placed)
    jax.tree.map(assert_array_equal, results, with_gradients(jnp.matmul)(a, b))
    assert "all-gather" in expected or collectives <= {"all-reduce", "reduce-scatter"}


@KINDS
def test_a_partitioned_function_under_vmap(kinds):
    mesh, a, b = make_mesh(kinds), integers(2, 3, 8), integers(8, 4)
    result, collectives = run(jax.vmap(split_dot, (0, None)), place(mesh, a, "data"), place(mesh, b, None, "model"))
    assert_array_equal(result, a @ b)
    assert not collectives


@KINDS
@pytest.mark.parametrize("groups, gathers", [(4, False), (1, False), (2, True)])
def test_one_name_may_have_several_sizes(kinds, groups, gathers):
    scale = mgpu.partitioned(lambda x, s: product(x, jnp.repeat(s, len(x) // len(s), 0)), "h _, h _ -> h _")
    mesh, x, scales = make_mesh(kinds), integers(8, 3), integers(groups, 3)
    result, collectives = run(scale, place(mesh, x, "model"), place(mesh, scales, *["model"] * (groups == 4)))
    assert_array_equal(result, x * scales.repeat(8 // groups, 0))
    assert bool(collectives) == gathers


@KINDS
def test_a_dimension_that_stays_whole_is_gathered(kinds):
    reverse = mgpu.partitioned(lambda x, _: {"x": product(x, x[:, ::-1])}, "m _, -> m _")
    x = integers(2, 8)
    assert_array_equal(reverse(place(make_mesh(kinds), x, "data", "model"), None)["x"], x * x[:, ::-1])


@KINDS
def test_a_result_that_the_gradient_needs_is_not_computed_again(kinds):
    square = jax.custom_vjp(lambda x: product(x, x))
    square.defvjp(lambda x: (y := square(x), (x, y)), lambda saved, g: (product(g, 2 * saved[1] / saved[0]),))
    x = place(make_mesh(kinds), X + 1, "model")
    step = jax.jit(jax.value_and_grad(lambda x: mgpu.partitioned(square, "m -> m")(x).sum()))
    with jax.set_mesh(x.sharding.mesh):
        assert step.lower(x).compile().as_text().count('custom_call_target="mgpu_kernel"') == 2
        assert_array_equal(step(x)[1], 2 * X + 2)


def test_xlas_older_partitioner(request):
    request.addfinalizer(functools.partial(jax.config.update, "jax_use_shardy_partitioner", True))
    jax.config.update("jax_use_shardy_partitioner", False)
    a, b = integers(4, 8), integers(8, 4)
    result, collectives = run(lambda a: split_dot(a, b), place(make_mesh((AUTO, AUTO)), a, "data"))
    assert_array_equal(result, a @ b)
    assert not collectives


def test_shards_of_unequal_size():
    a, b = integers(4, 8), integers(8, 4)
    assert_array_equal(run(lambda a: split_dot(a[:3], b), place(make_mesh((AUTO, AUTO)), a, "data"))[0], a[:3] @ b)


def test_a_traced_array_must_be_an_argument():
    with pytest.raises(TypeError, match="closes over a traced array"):
        jax.jit(lambda x: mgpu.partitioned(lambda y: x * y, "m -> m")(x))(X)


def test_a_shared_operands_gradient_is_summed_in_shard_map():
    mesh, a, b = make_mesh((AUTO, AUTO)), integers(4, 8), integers(8, 4)
    specs = {"in_specs": (P("data"), P(None, "model")), "out_specs": P("data", "model")}
    results, _ = run(with_gradients(jax.shard_map(split_dot, mesh=mesh, **specs)), a, b)
    jax.tree.map(assert_array_equal, results, with_gradients(jnp.matmul)(a, b))


def test_shardings_given_to_jit_and_the_target_reach_each_shard():
    def capability(x):
        return product(x, jnp.float32(mgpu.current_target().capability[0] + len(x) / 2))

    rows = NamedSharding(make_mesh((AUTO, AUTO)), P(("data", "model")))
    with mgpu.target("sm_100a"):
        result = jax.jit(mgpu.partitioned(capability, "m -> m"), in_shardings=rows)(np.ones(16, np.float32))
    assert_array_equal(result, 11)


@pytest.mark.parametrize(
    "rule, message",
    [("m k", "is not a rule"), ("m m -> m", "alike"), ("m -> m", r"shape \(2, 2\)"), ("m k, k -> m", "2 arguments")],
)
def test_a_wrong_rule_is_refused(rule, message):
    with pytest.raises((ValueError, TypeError), match=rf"kernel_cases.py:\d+: .*{message}"):
        mgpu.partitioned(functools.partial(jnp.sum, axis=1), rule)(np.ones((2, 2)))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_export_on_one_device_or_over_explicit_axes(is_sharded):
    x = integers(8, 128)
    x = place(make_mesh((EXPLICIT, EXPLICIT)), x, "data") if is_sharded else x
    add = jax.jit(mgpu.partitioned(jax.vmap(adder()), "m _ -> m _"))
    stored = jax.export.export(add, disabled_checks=mgpu.EXPORT_DISABLED_CHECKS)(x).serialize()
    assert_array_equal(jax.export.deserialize(stored).call(x), x + 1)
