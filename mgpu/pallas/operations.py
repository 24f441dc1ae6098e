"""What portable kernels took from `jax.experimental.pallas.triton`, for the releases of jax that no longer have it.

Where jax still has that module, these are its own, so that they also work with its compiler.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp

from mgpu.ir import jax_internals
from mgpu.pallas.interpreter import ATOMIC_PREFIX

_names = jax_internals.pallas_operations()
T = TypeVar("T", bound=Callable[..., Any])


def _unless_in_jax(own: T) -> T:
    return getattr(_names.triton, own.__name__, own)


@_unless_in_jax
@dataclasses.dataclass(frozen=True)
class CompilerParams:
    """Says that a kernel was written for blocks that all run at once. mgpu chooses its own warps and stages."""

    BACKEND: ClassVar[str] = "mgpu"
    num_warps: int | None = None
    num_stages: int | None = None


@_unless_in_jax
def load(
    ref: Any,
    *,
    mask: jax.Array | None = None,
    other: jax.typing.ArrayLike | None = None,
    cache_modifier: str | None = None,
    eviction_policy: str | None = None,
    volatile: bool = False,
) -> jax.Array:
    """Returns a Ref's elements, with `other` where `mask` is false. mgpu ignores the hints to the cache."""
    loaded: jax.Array = _names.load(ref, None, mask=mask, other=other, volatile=volatile)
    return loaded


@_unless_in_jax
def store(ref: Any, val: jax.Array, *, mask: jax.Array | None = None, eviction_policy: str | None = None) -> None:
    """Writes a Ref's elements where `mask` is true."""
    _names.store(ref, None, val, mask=mask)


@_unless_in_jax
def dot(
    a: jax.Array,
    b: jax.Array,
    trans_a: bool = False,
    trans_b: bool = False,
    allow_tf32: bool | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> jax.Array:
    """Returns the product of two matrices, summed in at least 32 bits."""
    if allow_tf32 is not None:
        precision = jax.lax.Precision.HIGH if allow_tf32 else jax.lax.Precision.HIGHEST
    total = jnp.int32 if jnp.issubdtype(a.dtype, jnp.integer) else jnp.float64 if a.dtype.itemsize == 8 else jnp.float32
    return jnp.dot(a.T if trans_a else a, b.T if trans_b else b, precision=precision, preferred_element_type=total)


def _atomic(operation: str, combine: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    def atomic(x_ref_or_view: Any, idx: Any, val: jax.typing.ArrayLike, *, mask: jax.Array | None = None) -> jax.Array:
        def update(value: jax.Array) -> jax.Array:
            old: jax.Array = _names.load(x_ref_or_view, idx, mask=mask)
            _names.store(x_ref_or_view, idx, combine(old, value), mask=mask)
            return old

        # `interpret=True` runs this function as it stands, and mgpu knows it by its name.
        update.__name__ = ATOMIC_PREFIX + operation
        shape = x_ref_or_view.shape if idx is None else x_ref_or_view.at[idx].shape
        old: jax.Array = jax.jit(update)(jnp.broadcast_to(jnp.asarray(val, x_ref_or_view.dtype), shape))
        return old

    atomic.__name__ = atomic.__qualname__ = f"atomic_{operation}"
    atomic.__doc__ = f"Combines `val` with `x_ref_or_view[idx]` by `{operation}`, atomically, where `mask` is true."
    return _unless_in_jax(atomic)


atomic_add = _atomic("add", jnp.add)
atomic_max = _atomic("max", jnp.maximum)
atomic_min = _atomic("min", jnp.minimum)
atomic_and = _atomic("and", jnp.bitwise_and)
atomic_or = _atomic("or", jnp.bitwise_or)
atomic_xor = _atomic("xor", jnp.bitwise_xor)
