"""Measures the errors of attention and the row kernels against f32, beside those of cuDNN and XLA. It needs a GPU."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from harness import require_gpu

from mgpu import ops
from mgpu.tools import bench
from mgpu.tools.workloads import WORKLOADS

# The head size and the options. A larger scale leaves each query with a few keys that matter.
ATTENTION: dict[str, tuple[int, dict[str, Any]]] = {
    "64": (64, {}),
    "128": (128, {}),
    "128, causal": (128, {"is_causal": True}),
    "128, scale 0.3": (128, {"scale": 0.3}),
    "128, scale 1": (128, {"scale": 1.0}),
    "256, window": (256, {"is_causal": True, "local_window_size": (300, 0)}),
}


def report(name: str, ours: Any, peer: Any, exact: Any) -> float:
    """Prints each array's largest error by both sides, as a share of its largest value. Returns the worst ratio."""
    arrays = zip(*map(jax.tree.leaves, (ours, peer, exact)), strict=True)
    errors = [
        (float(bench.relative_error(x, wanted)), float(bench.relative_error(y, wanted))) for x, y, wanted in arrays
    ]
    print(f"{name:32}", "  ".join(f"{x:.2e} / {y:.2e}" for x, y in errors), flush=True)
    # A result in f32 is its own reference, so the peer's error counts as one rounding at least.
    return max(x / max(y, 2**-24) for x, y in errors)


def in_f32(function: Callable[..., Any], arrays: Sequence[jax.Array]) -> Any:
    with jax.default_matmul_precision("highest"):
        return function(*(x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x for x in arrays))


def attention_ratio(name: str, size: int, options: dict[str, Any]) -> float:
    def side(function: Any) -> Any:
        def with_gradients(q: Any, k: Any, v: Any, d_out: Any) -> Any:
            out, pull_back = jax.vjp(functools.partial(function, **options), q, k, v)
            return out, pull_back(d_out)

        return jax.jit(with_gradients)

    arrays = list(jax.random.normal(jax.random.key(0), (4, 2, 2048, 4, size), jnp.bfloat16))
    cudnn = side(functools.partial(jax.nn.dot_product_attention, implementation="cudnn"))
    exact = in_f32(side(jax.nn.dot_product_attention), arrays)
    return report(f"attention {name}", side(ops.attention)(*arrays), cudnn(*arrays), exact)


def row_ratio(name: str, gradient: bool) -> float:
    case = WORKLOADS[name].build((512, 50257), "bfloat16", gradient=gradient)
    arrays = bench.random_inputs(case)
    return report(name + " gradient" * gradient, case.ours(*arrays), case.peer(*arrays), in_f32(case.peer, arrays))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=["attention", "rows"])
    family = parser.parse_args().family
    require_gpu()
    print("bf16, normal inputs: mgpu's error / the peer's, for each result")
    if family == "attention":
        ratios = [attention_ratio(name, *case) for name, case in ATTENTION.items()]
    else:
        names = "softmax", "rms_norm", "layer_norm", "cross_entropy"
        ratios = [row_ratio(name, gradient) for name in names for gradient in (False, True)]
    print(f"The worst ratio is {max(ratios):.2f}.")
    raise SystemExit(not all(ratio <= 2 for ratio in ratios))


if __name__ == "__main__":
    main()
