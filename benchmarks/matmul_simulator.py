"""Times the bf16 matmul in the simulator, with and without hazard checks, and beside another release of mgpu."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import mgpu


def measure(side: int) -> dict[str, object]:
    a, b = np.random.default_rng(0).standard_normal((2, side, side), np.float32).astype(jnp.bfloat16)
    matmul = jax.jit(lambda a, b: mgpu.ops.matmul(a, b, out_dtype=np.float32)).lower(a, b).compile()
    start = time.process_time()
    result = np.asarray(matmul(a, b))
    seconds = time.process_time() - start
    error = np.abs(result[:64] - a[:64].astype(np.float64) @ b.astype(np.float64)).max()
    return {"seconds": seconds, "error": error, "digest": hashlib.sha256(result.tobytes()).hexdigest()}


def in_process(python: str, side: int, mode: str) -> dict[str, object]:
    environment = os.environ | {"MGPU_CHECK": mode, "JAX_PLATFORMS": "cpu"}
    command = [python, __file__, "--side", str(side), "--once"]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096)
    parser.add_argument("--against", metavar="PYTHON", help="an interpreter that has the other release")
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        print(json.dumps(measure(options.side)))
        return
    for name, mode in (("unchecked", "off"), ("checked", "warn")):
        own = in_process(sys.executable, options.side, mode)
        print(f"{name}: {own['seconds']:.1f} s of CPU time; 64 rows are within {own['error']:.1e} of exact", flush=True)
        if options.against:
            other = in_process(options.against, options.side, mode)
            bits = "the same" if own["digest"] == other["digest"] else "other"
            print(
                f"  the other release: {other['seconds']:.1f} s, {other['seconds'] / own['seconds']:.1f}x, {bits} bits"
            )


if __name__ == "__main__":
    main()
