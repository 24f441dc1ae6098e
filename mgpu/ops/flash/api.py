"""`attention` and `paged_attention`: they check their arguments, and pick the kernels that the shapes need."""

import dataclasses
import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mgpu
from mgpu.ops.arguments import as_i32, check_array, static_number
from mgpu.ops.flash.blackwell_forward import blackwell_forward
from mgpu.ops.flash.decoding import choose_decoding_config, decode
from mgpu.ops.flash.hopper_backward import attention_gradients, choose_backward_config
from mgpu.ops.flash.hopper_forward import choose_forward_config, hopper_forward
from mgpu.ops.flash.problem import Problem

_DTYPES = (jnp.bfloat16, jnp.float16)
_HEAD_SIZES = (64, 128, 256)
# Positions are 32-bit numbers, and a window adds two of them.
_MOST_ROWS = 2**29


def attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
) -> Any:
    """Returns `softmax(scale * query @ key.T) @ value` for each head, as `jax.nn.dot_product_attention` does.

    `query` is (batch, queries, heads, size), and `key` and `value` are (batch, keys, kv_heads, size); the batch may be
    left out. Query `i` sees key `j` if both are within their example's lengths, `j <= i` where `is_causal`, and
    `i - before <= j <= i + after` for a window of (before, after). A query that sees no key gives zeros. With
    `return_residual`, the result is a pair, whose second part is each query's log-sum-exp in f32.
    """
    _check_operands("attention", query=query, key=key, value=value)
    if query.ndim != key.ndim or query.ndim not in (3, 4) or query.shape[:-3] != key.shape[:-3]:
        raise ValueError(
            "attention takes a query of (batch, queries, heads, size) and a key of (batch, keys, kv_heads, size), or "
            f"both without the batch, and got {query.shape} and {key.shape}. Reshape them."
        )
    problem = _problem_of("attention", query.shape, key.shape[-3:], query.dtype, scale)
    before, after = _window("attention", local_window_size, problem)
    problem = dataclasses.replace(problem, before=before, after=min(after or 0, 0) if is_causal else after)
    lengths = {"query_seq_lengths": query_seq_lengths, "key_value_seq_lengths": key_value_seq_lengths}
    for name, array in lengths.items():
        if array is not None:
            _check_per_example("attention", name, array, problem.batch)
    return _attention(problem, bool(return_residual), query, key, value, tuple(lengths.values()))


def paged_attention(
    query: Any,
    key_pages: Any,
    value_pages: Any,
    page_table: Any,
    lengths: Any,
    *,
    scale: float | None = None,
    local_window_size: int | None = None,
    return_residual: bool = False,
) -> Any:
    """Attends the last tokens of each sequence to a cache that lies in pages, and already holds those tokens.

    `query` is (batch, heads, size) for one token, or (batch, tokens, heads, size) for several, which are causal. The
    pages are (pages, page_size, kv_heads, size). Sequence `b` has `lengths[b]` keys, and key `j` is in the page
    `page_table[b, j // page_size]`. Slots and entries past that length may hold anything. With a window, a query sees
    that many keys before its own. A sequence that reads a page which does not exist gives NaN. There is no gradient.
    """
    _check_operands("paged_attention", query=query, key_pages=key_pages, value_pages=value_pages)
    check_array("paged_attention", "page_table", page_table, jnp.integer)
    if query.ndim not in (3, 4) or key_pages.ndim != 4 or page_table.ndim != 2 or len(page_table) != len(query):
        raise ValueError(
            "paged_attention takes a query of (batch, heads, size) or (batch, tokens, heads, size), pages of (pages, "
            "page_size, kv_heads, size) and a page_table of (batch, most pages), and got "
            f"{query.shape}, {key_pages.shape} and {page_table.shape}. Reshape them."
        )
    _check_per_example("paged_attention", "lengths", lengths, len(query))
    pages, page_size, *head_shape = key_pages.shape
    if not 0 < pages * page_size <= _MOST_ROWS:
        raise ValueError(f"paged_attention takes from 1 to {_MOST_ROWS:,} slots, got {pages} pages of {page_size}.")
    shape = query.shape if query.ndim == 4 else (len(query), 1, *query.shape[1:])
    problem = _problem_of("paged_attention", shape, (page_table.shape[1] * page_size, *head_shape), query.dtype, scale)
    problem = dataclasses.replace(problem, before=_window("paged_attention", local_window_size, problem)[0])
    return _paged_attention(problem, bool(return_residual), query, key_pages, value_pages, page_table, lengths)


def _check_operands(op: str, **operands: Any) -> None:
    for name, array in operands.items():
        check_array(op, name, array, *_DTYPES)
    (_, query), (key_name, key), (value_name, value) = operands.items()
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"{op} takes one dtype, and got {query.dtype}, {key.dtype} and {value.dtype}. Use .astype().")
    if key.shape != value.shape:
        raise ValueError(f"{op} takes {key_name} and {value_name} of one shape, and got {key.shape} and {value.shape}.")


def _check_per_example(op: str, name: str, array: Any, batch: int) -> None:
    check_array(op, name, array, jnp.integer)
    if array.shape != (batch,):
        raise ValueError(f"{op}'s {name} must have shape ({batch},), an entry for each example, and has {array.shape}.")


def _problem_of(op: str, query_shape: Any, key_shape: Any, dtype: Any, scale: Any) -> Problem:
    (*examples, queries, heads, size), (keys, kv_heads, key_size) = query_shape, key_shape
    batch = math.prod(examples)
    if size != key_size or size not in _HEAD_SIZES:
        raise ValueError(
            f"{op} takes one head size, which is 64, 128 or 256, and got {size} for queries and {key_size} for keys. "
            "Pad the last axis with zeros, and pass the scale of the true size."
        )
    if not kv_heads or heads % kv_heads:
        raise ValueError(
            f"{op} shares each key head among query heads, so {heads} must be a multiple of {kv_heads}. "
            "Heads are the second axis from the end."
        )
    if batch * max(queries * heads, keys) > _MOST_ROWS:
        raise ValueError(
            f"{op} takes up to {_MOST_ROWS:,} keys, and as many queries times heads, in a whole batch. It got "
            f"{batch * keys:,} and {batch * queries * heads:,}. Split the batch."
        )
    scale = size**-0.5 if scale is None else static_number(op, "scale", scale)
    return Problem(batch, queries, keys, heads, kv_heads, size, np.dtype(dtype), scale)


def _window(op: str, window: Any, problem: Problem) -> tuple[int | None, int | None]:
    """Returns the keys that are seen before and after a query's position, with None for all."""
    if window is None:
        return None, None
    sides = tuple(window) if isinstance(window, (tuple, list)) else (window, window)
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) for side in sides):
        raise TypeError(f"{op}'s local_window_size must be a Python integer or a pair (before, after), not {window!r}.")
    longest = max(problem.queries, problem.keys)
    before, after = (None if side >= longest else max(int(side), -longest) for side in sides)
    return before, after


def _shaped_like(query: jax.Array, results: Any, with_lse: bool) -> Any:
    out = results[0].reshape(query.shape)
    return (out, results[1].reshape(query.shape[:-1])) if with_lse else out


def _is_empty(problem: Problem) -> bool:
    return 0 in (problem.batch, problem.queries, problem.heads, problem.keys)


def _nothing_seen(problem: Problem) -> list[jax.Array]:
    return [jnp.full(x.shape, fill, x.dtype) for x, fill in zip(problem.results, (0, -np.inf), strict=True)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attention(problem: Problem, with_lse: bool, q: Any, k: Any, v: Any, lengths: Any) -> Any:
    if _is_empty(problem):
        return _shaped_like(q, _nothing_seen(problem), with_lse)
    operands = (x.reshape(problem.batch, *x.shape[-3:]) for x in (q, k, v))
    # Only a query whose position does not matter can be moved to another device.
    s = "s" if problem.before is None and problem.after is None and lengths[0] is None else "_"
    on_shards = mgpu.partitioned(
        lambda q, k, *rest: _differentiable(_for_shards(problem, q, k), with_lse, q, k, *rest),
        f"b {s} h _, b _ h _, b _ h _, b -> b {s} h _, b {s} h",
    )
    return _shaped_like(q, on_shards(*operands, jax.tree.map(as_i32, lengths)), with_lse)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _paged_attention(problem: Problem, with_lse: bool, q: Any, k: Any, v: Any, table: Any, lengths: Any) -> Any:
    if _is_empty(problem):
        return _shaped_like(q, _nothing_seen(problem), with_lse)
    operands = q.reshape(problem.results[0].shape), k, v, (None, as_i32(lengths)), as_i32(table)

    @mgpu.partitioned(rule="b _ h _, _ _ h _, _ _ h _, b, b _ -> b _ h _, b _ h")
    def on_shards(q: Any, k: Any, *rest: Any) -> Any:
        own = _for_shards(problem, q, k)
        return decode(own, choose_decoding_config(own), q, k, *rest)

    return _shaped_like(q, on_shards(*operands), with_lse)


def _for_shards(problem: Problem, q: Any, k: Any) -> Problem:
    return dataclasses.replace(problem, batch=q.shape[0], queries=q.shape[1], heads=q.shape[2], kv_heads=k.shape[2])


def _has_few_queries(problem: Problem) -> bool:
    """Returns whether tiles of one head's queries would be mostly empty, or leave most of the GPU idle."""
    tiles = problem.batch * problem.heads * mgpu.ceil_div(problem.queries, 128)
    is_long = problem.after is None and problem.keys >= 16 * max(problem.queries, 128)
    return problem.queries <= 32 or (is_long and 4 * tiles <= mgpu.current_target().multiprocessors)


def _forward(problem: Problem, *operands: Any) -> Any:
    features = mgpu.current_target().features
    if _has_few_queries(problem) or not features & {"wgmma", "tcgen05"}:
        return decode(problem, choose_decoding_config(problem), *operands)
    if "tcgen05" in features:
        return blackwell_forward(problem, operands)(*operands)
    return hopper_forward(problem, choose_forward_config(problem), operands)(*operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(problem: Problem, with_lse: bool, *operands: Any) -> Any:
    return _forward(problem, *operands)


def _forward_and_saved(problem: Problem, with_lse: bool, *operands: Any) -> Any:
    if "wgmma" not in (target := mgpu.current_target()).features:
        raise NotImplementedError(
            f"attention's gradient has a kernel for Hopper (sm_90a) only, and the target is {target.name}. "
            "Train with jax.nn.dot_product_attention on this GPU."
        )
    results = _forward(problem, *operands)
    return results, (*operands, *results)


def _backward(problem: Problem, with_lse: bool, saved: Any, cotangents: Any) -> Any:
    d_out, d_lse = cotangents
    return *attention_gradients(
        problem, choose_backward_config(problem), saved, d_out, d_lse if with_lse else None
    ), None


_differentiable.defvjp(_forward_and_saved, _backward)
