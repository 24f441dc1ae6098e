"""Which target kernels are built for."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import jax

from mgpu.ir.targets import TARGETS, Target

_WITHOUT_GPU = "sm_90a"

# JAX makes this part of jit's cache key.
_chosen = jax.make_user_context(None)


def _named(name: Any, source: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"{source} is {name!r}, which is not a target. Choose from {', '.join(TARGETS)}.")
    return TARGETS[name]


@contextlib.contextmanager
def target(name: str) -> Iterator[None]:
    """Builds the kernels that this thread calls inside the block for an architecture, such as `"sm_100a"`."""
    with _chosen(_named(name, "The name given to mgpu.target").name):
        yield


def gpu_in_use() -> Any | None:
    """Returns the NVIDIA GPU that JAX computes on by default, or None if kernels go to the simulator."""
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return device if device.platform in ("gpu", "cuda") else None


def _capability(device: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in str(device.compute_capability).split("."))


def _own_target(device: Any) -> Target:
    capability = _capability(device)
    for candidate in reversed(TARGETS.values()):
        is_earlier = candidate.capability[0] == capability[0] and candidate.capability < capability
        if candidate.capability == capability or (candidate.is_portable and is_earlier):
            return candidate
    raise NotImplementedError(
        f"mgpu has no target for the {device.device_kind} (compute capability {device.compute_capability}); it knows "
        f"{', '.join(TARGETS)}. Set JAX_PLATFORMS=cpu to run kernels in the simulator."
    )


def assembled_for(built_for: Target, device: Any | None) -> Target:
    """Returns the target to assemble a kernel's PTX for: the GPU's own, if the kernel is for an earlier generation."""
    is_earlier = device is not None and built_for.capability[0] < _capability(device)[0]
    return _own_target(device) if built_for.is_portable and is_earlier else built_for


def current_target() -> Target:
    """Returns the target that a kernel called now is built for.

    That is the one of `mgpu.target`, else of MGPU_TARGET, else the GPU's own, else sm_90a. Its `multiprocessors` and
    `shared_memory_bytes` are those of the GPU in use, or of the one that the simulator models.
    """
    return target_for(gpu_in_use())


def target_for(device: Any | None) -> Target:
    """Returns what `current_target` would if that GPU were in use, or none."""
    if name := _chosen.value or os.environ.get("MGPU_TARGET"):
        chosen = _named(name, "MGPU_TARGET")
    else:
        chosen = _own_target(device) if device else TARGETS[_WITHOUT_GPU]
    if device is None or _capability(device)[0] != chosen.capability[0]:
        return chosen
    shared = getattr(device, "shared_memory_per_block_optin", chosen.shared_memory_bytes)
    return dataclasses.replace(chosen, multiprocessors=device.core_count, shared_memory_bytes=shared)
