"""Which of mgpu's names each of Mosaic GPU's modules holds."""

import functools
import importlib
import os
import types
from collections.abc import Iterable
from typing import Any

import jax

import mgpu
from mgpu import layouts
from mgpu.compat import helpers
from mgpu.ir import bindings
from mgpu.lang.copies.tma import options
from mgpu.lang.memory import transforms

# Mosaic GPU's modules re-export one another freely, so all the lane-level ones get every lane-level name.
_LANE_LEVEL = (
    "ir.types",
    "ir.values",
    "lang.memory.addresses",
    "lang.sync.barriers",
    "lang.memory.clusters",
    "lang.memory.indexing",
    "lang.core.intrinsics",
    "lang.memory.refs",
    "lang.sync.tcgen05",
    "lang.core.threads",
    "dialect.barriers",
    "compat.helpers",
)


def _defined_in(paths: Iterable[str]) -> dict[str, Any]:
    modules = [importlib.import_module(f"mgpu.{path}") for path in paths]
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if not name.startswith("_") and (name.isupper() or getattr(value, "__module__", None) == module.__name__)
    }


def _exported_by(module: types.ModuleType) -> dict[str, Any]:
    members = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in members.items() if not isinstance(value, types.ModuleType)}


def _submodules(common: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        "core": common,
        "utils": common | {"memref": bindings.memref, "nvvm": bindings.nvvm, "functools": functools},
        "fragmented_array": common | {"_tiled_wgmma_layout": layouts.WGMMA_LAYOUT.resized},
        "launch_context": common
        | {"Rounding": transforms.Rounding, "_is_tma_reduction_op_supported": options.is_reduction_supported},
        "layouts": {name: getattr(mgpu.dialect, name) for name in ("to_layout_attr", "from_layout_attr")},
        "dialect": _exported_by(mgpu.dialect) | _defined_in(["compat.dialect"]),
        "profiler": _exported_by(mgpu.profiler),
        "tcgen05": _exported_by(mgpu.tcgen05),
    }


def _module(name: str, members: dict[str, Any]) -> types.ModuleType:
    module = types.ModuleType(name, "Mosaic GPU's module of this name, provided by mgpu.")
    vars(module).update(members)
    return module


def build_package(name: str) -> Any:
    """Returns a module like Mosaic GPU's top one. Its `SUBMODULES` lists the others."""
    common = _defined_in(_LANE_LEVEL) | _exported_by(layouts) | _exported_by(mgpu) | helpers.ALIASES
    submodules = {leaf: _module(f"{name}.{leaf}", members) for leaf, members in _submodules(common).items()}
    # In the package itself, `wgmma` and `mma` are the functions. The examples are the ones that JAX's sources have.
    others = [_module(f"{name}.{leaf}", common) for leaf in ("wgmma", "mma")]
    examples = [os.path.join(folder, "experimental", "mosaic", "gpu", "examples") for folder in jax.__path__]
    others.append(_module(f"{name}.examples", {"__path__": examples}))
    return _module(name, common | submodules | {"__path__": [], "SUBMODULES": (*submodules.values(), *others)})
