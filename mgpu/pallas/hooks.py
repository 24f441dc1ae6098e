"""The changes to JAX that send Pallas's kernels to mgpu, and undoing them."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mgpu.ir import jax_internals
from mgpu.ir.bindings import Module, Value
from mgpu.ir.targets import Target
from mgpu.pallas import mosaic, portable
from mgpu.runtime import devices, inspection

Rule = Callable[..., Any]

# What Pallas and its library kernels ask of a device.
_DEVICE_ATTRIBUTES: dict[str, Callable[[Target], object]] = {
    "compute_capability": lambda target: "{}.{}".format(*target.capability),
    "core_count": lambda target: target.multiprocessors,
    "shared_memory_per_block_optin": lambda target: target.shared_memory_bytes,
}
_CUDA_RUNTIME_VERSION = 13000


class Installation(contextlib.ExitStack):
    """What `install` returns. To leave it as a context manager, or to `close` it, undoes that call."""


_lock = threading.Lock()
# The `replace_mosaic` of each call of `install` that has not been undone, and the patches that they share.
_requests: list[bool] = []
_patches = contextlib.ExitStack()


def install(*, replace_mosaic: bool = False) -> Installation:
    """Makes Pallas's kernels run on mgpu. As a context manager, it undoes that at the end of its block.

    Portable kernels are compiled by mgpu, for the GPU or the simulator. Kernels for the Mosaic GPU back end run in the
    simulator, and on a GPU keep JAX's compiler unless `replace_mosaic` is set. `interpret=True` keeps its meaning.
    """
    names, installation = jax_internals.pallas(), Installation()
    with _lock:
        if not _requests:
            _patch(names, _patches)
        _requests.append(replace_mosaic)
    jax.clear_caches()
    installation.callback(_uninstall, replace_mosaic)
    return installation


def _uninstall(replace_mosaic: bool) -> None:
    with _lock:
        _requests.remove(replace_mosaic)
        if not _requests:
            _patches.close()
    jax.clear_caches()


def _patch(names: jax_internals.PallasNames, patches: contextlib.ExitStack) -> None:
    def replace(owner: object, name: str, new: object) -> None:
        patches.enter_context(mock.patch.object(owner, name, new, create=True))

    def register(primitive: Primitive, rule: Rule, *platforms: str) -> None:
        for table in (names.platform_lowerings[platform] for platform in platforms):
            if primitive in table:
                patches.callback(table.__setitem__, primitive, table[primitive])
            else:
                patches.callback(table.pop, primitive)
        for platform in platforms:
            mlir.register_lowering(primitive, rule, platform)

    for name, answer in _DEVICE_ATTRIBUTES.items():
        replace(jax.Device, name, property(functools.partial(_device_attribute, answer)))
    if names.attention.cuda_versions is None:
        versions = types.SimpleNamespace(cuda_runtime_get_version=lambda: _CUDA_RUNTIME_VERSION)
        replace(names.attention, "cuda_versions", versions)
    # Other rules call these two by name.
    lower_module = functools.partial(_lower_module, getattr(*names.module_rule))
    replace(*names.module_rule, lower_module)
    register(names.mosaic_gpu_p, lower_module, "cpu", "cuda")
    lower_call = functools.partial(_lower_pallas_call, names, getattr(*names.pallas_call_rule))
    replace(*names.pallas_call_rule, lower_call)
    register(names.pallas_call_p, lower_call, "cpu", "cuda")
    if names.mosaic_mpmd_map_rule is not None:
        register(names.mpmd_map_p, functools.partial(_lower_mpmd_map, names), "cpu")
    late = {names.mosaic_gpu_p, names.pallas_call_p, names.mpmd_map_p, *names.core_map_p}
    replace(inspection, "BUILT_WHEN_LOWERED", late)


def _device_attribute(answer: Callable[[Target], object], device: jax.Device) -> object:
    if device.platform != "cpu":
        raise AttributeError  # Python then asks the device's `__getattr__`, which has a real GPU's answers.
    return answer(devices.current_target())


def _platforms(ctx: mlir.LoweringRuleContext) -> Sequence[str]:
    return ctx.platforms or ctx.module_context.platforms


def _lower_module(stock: Rule, ctx: mlir.LoweringRuleContext, *operands: Value, module: Module, **params: Any) -> Any:
    if "cpu" not in _platforms(ctx) and not _requests[-1]:
        return stock(ctx, *operands, module=module, **params)
    # In-outs are the last operands and the last results.
    last = {len(operands) - n: len(ctx.avals_out) - n for n in range(len(params["inout_types"]), 0, -1)}
    aliases = dict(params.get("input_output_aliases", ())) | last
    return mlir.lower_fun(lambda *arrays: mosaic.call(module, arrays, ctx.avals_out, aliases))(ctx, *operands)


def _lower_pallas_call(
    names: jax_internals.PallasNames, stock: Rule, ctx: mlir.LoweringRuleContext, *operands: Value, **params: Any
) -> Any:
    if params["interpret"] or not {"cpu", "cuda"} & {*_platforms(ctx)}:
        return stock(ctx, *operands, **params)
    if portable.is_portable(params):
        return mlir.lower_fun(functools.partial(portable.call, **params))(ctx, *operands)
    is_mosaic = params["compiler_params"] is None or isinstance(params["compiler_params"], names.MosaicParams)
    is_simulated = is_mosaic and "cpu" in _platforms(ctx) and names.mosaic_pallas_call_rule is not None
    return (names.mosaic_pallas_call_rule if is_simulated else stock)(ctx, *operands, **params)


def _lower_mpmd_map(
    names: jax_internals.PallasNames, ctx: mlir.LoweringRuleContext, *operands: Value, **params: Any
) -> Any:
    is_mosaic = not params["interpret"] and isinstance(params["meshes"][0], names.MosaicMesh)
    return (names.mosaic_mpmd_map_rule if is_mosaic else names.mpmd_map_rule)(ctx, *operands, **params)
