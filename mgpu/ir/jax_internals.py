"""Every private name of JAX and jaxlib that mgpu uses. A release may move one, so each comes with its purpose."""

import functools
import importlib.util
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


def _find(name: str, purpose: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"mgpu needs {name.replace(':', '.')} to {purpose}, and jax {jax.__version__} does not have it. Install "
            "a newer mgpu, or a jax that this one was tested with: 0.10.2 to 0.12.2."
        ) from error


register_dialects = _find("jaxlib.mlir._mlir_libs._jax_mlir_ext:register_dialects", "load MLIR's dialects")
mlir_globals = _find("jaxlib.mlir._mlir_libs._mlir:globals", "record the source line of each op")
Effect = _find("jax._src.effects:Effect", "keep a kernel that has no results")
# An effect is refused in each of these places, unless its class is listed there.
ALLOWED_EFFECTS = [
    _find(f"jax._src.effects:{place}_effects", "allow a kernel that has no results under JAX's transforms")
    for place in ("lowerable", "control_flow_allowed", "remat_allowed", "custom_derivatives_allowed")
]
weakref_cache_key_types = _find("jax._src.util:weakref_cache_key_types", "free a kernel that is no longer used")
get_axis_env = _find("jax._src.core:get_axis_env", "see which mesh axes a vmap is sharded over")

# Pallas changes its internals freely, so a release that is not listed is refused.
_PALLAS_RELEASES = ("0.10", "0.11", "0.12")


class PallasOperations(NamedTuple):
    """Pallas's masked load and store, and its module for the Triton back end, or None in a release without it."""

    load: Callable[..., Any]
    store: Callable[..., Any]
    triton: Any


def pallas_operations() -> PallasOperations:
    """Returns what the operations of `mgpu.pallas` are made from. The first two are looked up when they are called."""

    def late(name: str) -> Callable[..., Any]:
        return lambda *args, **options: _find(f"jax._src.pallas.primitives:{name}", "mask an access")(*args, **options)

    triton = "jax.experimental.pallas.triton"
    has_triton = importlib.util.find_spec(triton) is not None
    return PallasOperations(late("load"), late("store"), importlib.import_module(triton) if has_triton else None)


class PallasNames(NamedTuple):
    """What `mgpu.pallas.install` changes or calls. A pair is an attribute's owner and its name."""

    platform_lowerings: Any
    mosaic_gpu_p: Any
    pallas_call_p: Any
    mpmd_map_p: Any
    core_map_p: tuple[Any, ...]  # Empty in releases that lack it.
    module_rule: tuple[Any, str]
    pallas_call_rule: tuple[Any, str]
    mpmd_map_rule: Callable[..., Any]
    # jax 0.10 lowers Mosaic GPU's kernels through the first of these, and later releases through the second.
    mosaic_pallas_call_rule: Any
    mosaic_mpmd_map_rule: Any
    mosaic_primitives: Any
    MosaicParams: type
    MosaicMesh: type
    attention: Any


@functools.cache
def pallas() -> PallasNames:
    """Imports Pallas, which the rest of mgpu never does, and returns its private names."""
    if ".".join(jax.__version__.split(".")[:2]) not in _PALLAS_RELEASES:
        raise ImportError(
            f"mgpu.pallas knows Pallas as it is in jax {', '.join(_PALLAS_RELEASES)}, and this is jax "
            f"{jax.__version__}. Install one of those, or a newer mgpu. The rest of mgpu does not use Pallas."
        )

    def find(name: str) -> Any:
        return _find(name, "run Pallas's kernels")

    def rule(module: str, name: str) -> tuple[Any, str]:
        find(f"{module}:{name}")
        return find(module), name

    back_end = "jax._src.pallas.mosaic_gpu"
    registration, core = find(f"{back_end}.pallas_call_registration"), find("jax._src.pallas.core")
    return PallasNames(
        find("jax._src.interpreters.mlir:_platform_specific_lowerings"),
        find("jax.experimental.mosaic.gpu.core:mosaic_gpu_p"),
        find("jax._src.pallas.pallas_call:pallas_call_p"),
        find("jax._src.pallas.mpmd:mpmd_map_p"),
        (core.core_map_p,) if hasattr(core, "core_map_p") else (),
        rule("jax.experimental.mosaic.gpu.core", "_mosaic_gpu_lowering_rule"),
        rule("jax._src.pallas.pallas_call", "_pallas_call_lowering"),
        find("jax._src.pallas.mpmd:_mpmd_map_lowering"),
        getattr(registration, "pallas_call_lowering", None),
        getattr(registration, "mpmd_map_mgpu_lowering_rule", None),
        find(f"{back_end}.primitives"),
        find(f"{back_end}.core:CompilerParams"),
        find(f"{back_end}.core:Mesh"),
        find("jax.experimental.pallas.ops.gpu.attention_mgpu"),
    )
