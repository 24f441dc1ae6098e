"""Attention in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from accuracy import BF16, normal


def operands(batch, queries, keys, heads, kv_heads, size, dtype=BF16):
    return normal((batch, queries, heads, size), *2 * [(batch, keys, kv_heads, size)], dtype=dtype)


def visible(q, k, is_causal=False, local_window_size=None, query_seq_lengths=None, key_value_seq_lengths=None):
    """Returns which keys each query sees, as (batch, 1, queries, keys)."""
    i, j = np.arange(q.shape[1])[:, None], np.arange(k.shape[1])
    mask = np.broadcast_to((j <= i) | (not is_causal), (len(q), 1, len(i), len(j)))
    if local_window_size is not None:
        before, after = np.broadcast_to(local_window_size, 2)
        mask = mask & (i - before <= j) & (j <= i + after)
    for positions, lengths in ((i, query_seq_lengths), (j, key_value_seq_lengths)):
        if lengths is not None:
            mask = mask & (positions < lengths[:, None, None, None])
    return mask


def plain_attention(q, k, v, mask, scale=None):
    """Returns the output and the log-sum-exp. Products take operands of q's dtype, as XLA's attention does."""
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    wide = {"preferred_element_type": jnp.float32, "precision": "highest"}
    logits = jnp.einsum("bthd,bshd->bhts", q, k, **wide) * (q.shape[-1] ** -0.5 if scale is None else scale)
    sees_any = mask.any(-1, keepdims=True)
    logits = jnp.where(mask | ~sees_any, logits, -jnp.inf)
    weights = jnp.where(sees_any, jax.nn.softmax(logits), 0).astype(q.dtype)
    lse = jnp.where(sees_any[..., 0], jax.nn.logsumexp(logits, -1), -jnp.inf)
    return jnp.einsum("bhts,bshd->bthd", weights, v, precision="highest"), lse.transpose(0, 2, 1)
