"""From a module that Mosaic GPU has lowered to one of mgpu's kernels.

The module holds a host function, which makes the tensor maps and ends in a `gpu.launch`. The launch's body becomes the
kernel, with a parameter for each buffer and each map.
"""

import dataclasses
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from mgpu.ir import locations, types
from mgpu.ir.bindings import Module, Operation, Value, func, ir, llvm, passmanager
from mgpu.ir.instructions import ops_in
from mgpu.ir.program import Dim3, Program
from mgpu.ir.targets import tracing_for
from mgpu.lang.core.trace import LaunchShape
from mgpu.lang.launch.reallocation import launch_registers
from mgpu.pallas.mosaic_host import Host, argument_number
from mgpu.runtime import devices
from mgpu.runtime.payload import Buffer, Role
from mgpu.runtime.primitive import kernel_p
from mgpu.runtime.traced import TracedKernel


def call(
    module: Module, operands: Sequence[jax.Array], results: Sequence[ShapedArray], aliases: Mapping[int, int]
) -> Any:
    """Runs a module as Mosaic GPU's custom call would. `aliases` says which operands are updated into which results."""
    count = len(operands)
    inputs = [number for number in range(count) if number not in aliases]
    outputs = [number for number in range(len(results)) if number not in aliases.values()]
    # XLA numbers the operands and then the results. mgpu's parameters are the inputs, the in-outs and the outputs.
    groups = {Role.INPUT: inputs, Role.IN_OUT: list(aliases), Role.OUTPUT: [count + number for number in outputs]}
    arrays: list[Any] = [*operands, *results]
    buffers = [
        Buffer(role, arrays[n].shape, np.dtype(arrays[n].dtype)) for role, group in groups.items() for n in group
    ]
    positions = {number: position for position, number in enumerate(n for group in groups.values() for n in group)}
    positions |= {count + result: positions[operand] for operand, result in aliases.items()}
    kernel = TracedKernel(_program(module, buffers, positions), buffers)
    values = kernel_p.bind(*(operands[number] for number in (*inputs, *aliases)), kernel=kernel)
    return [value for _, value in sorted(zip([*aliases.values(), *outputs], values, strict=True), key=lambda x: x[0])]


def _copy(module: Module) -> Module:
    module.operation.write_bytecode(data := io.BytesIO())
    copy: Module = ir.Module.parse(data.getvalue(), context=module.context)
    return copy


def _program(original: Module, buffers: Sequence[Buffer], positions: Mapping[int, int]) -> Program:
    module, target = _copy(original), devices.current_target()
    top = [view.operation for view in module.body]
    if "mosaic_gpu.collective_metadata_used" in module.operation.attributes or any(
        "nvshmem" in _name(op) for op in top
    ):
        raise NotImplementedError("This Pallas kernel talks to other GPUs, and mgpu runs a kernel on one.")
    main = next(op for op in top if op.name == "func.func" and len(op.regions[0].blocks))
    *before, launch = _up_to_launch(main)
    host, name = Host(before), _name(main).removesuffix("_mosaic_gpu")

    def sizes(kind: str) -> Dim3:
        x, y, z = (1 if (size := getattr(launch.opview, kind + dim)) is None else host.value(size) for dim in "XYZ")
        return x, y, z

    shape, entry = LaunchShape(*map(sizes, ("gridSize", "blockSize", "clusterSize"))), _entry(name)
    smem_bytes = host.value(launch.opview.dynamicSharedMemorySize)
    lines = filter(None, (locations.source_line(op.location) for op in ops_in(launch)))
    line = next(lines, Program.defined_at)
    with module.context, tracing_for(target), locations.explicit_locations(), ir.Location.file(*line, 0):
        _outline(module, entry, before, launch, buffers, positions, list(host.tensor_maps))
        for op in top:
            op.erase()
        # With warpgroup semantics, Mosaic GPU leaves casts to its own types that nothing uses.
        passmanager.PassManager.parse("builtin.module(canonicalize)").run(module.operation)
        registers = launch_registers((op for op in ops_in(module.operation) if op.name == "nvvm.setmaxregister"), shape)
    return Program(
        module,
        entry,
        target,
        shape.grid,
        shape.block,
        shape.cluster,
        smem_bytes,
        tensor_maps=tuple(dataclasses.replace(x, buffer=positions[x.buffer]) for x in host.tensor_maps.values()),
        launch_registers=registers,
        uses_pdl="mosaic_gpu.uses_pdl" in module.operation.attributes,
        is_from_mosaic=True,
        name=name,
        defined_at=line,
    )


def _name(op: Operation) -> str:
    return str(op.attributes["sym_name"].value) if "sym_name" in op.attributes else ""


def _entry(name: str) -> str:
    return "pallas_" + re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:120]


def _up_to_launch(main: Operation) -> list[Operation]:
    ops = [view.operation for view in main.regions[0].blocks[0]]
    return ops[: [op.name for op in ops].index("gpu.launch") + 1]


def _users(op: Operation) -> list[Operation]:
    return [use.owner.operation for result in op.results for use in result.uses]


def _outline(
    module: Module,
    entry: str,
    host: Sequence[Operation],
    launch: Operation,
    buffers: Sequence[Buffer],
    positions: Mapping[int, int],
    map_offsets: Sequence[int],
) -> None:
    """Moves the launch's body into a new function, with the host's ops whose values it uses."""
    arguments = {op: positions[number] for op in host if (number := argument_number(op)) is not None}
    parameters = [ir.MemRefType.get(x.shape, types.dtype_to_ir_type(x.dtype)) for x in buffers]
    for op, position in arguments.items():
        parameters[position] = op.result.type
    with ir.InsertionPoint(module.body):
        block = func.FuncOp(entry, ([*parameters, *[llvm.PointerType.get()] * len(map_offsets)], [])).add_entry_block()
    with ir.InsertionPoint(block):
        end = func.ReturnOp([])
    for op, position in arguments.items():
        op.result.replace_all_uses_with(block.arguments[position])
    maps = dict(zip(map_offsets, list(block.arguments)[len(buffers) :], strict=True))
    for op in (op for op in host if op.name == "llvm.load" and isinstance(op.result.type, llvm.ArrayType)):
        _pass_maps_one_by_one(op, maps)
    needed: dict[Operation, None] = {}
    for op in reversed(host):
        if any(user in needed or user.parent != launch.parent for user in _users(op)):
            needed[op] = None
    for op in (*reversed(needed), *list(launch.regions[0].blocks[0])[:-1]):
        op.move_before(end)


def _pass_maps_one_by_one(table: Operation, maps: Mapping[int, Value]) -> None:
    """Mosaic GPU passes its tensor maps as one array, to which the body takes a pointer."""
    for pointer in _users(table):
        for element in (op for op in _users(pointer) if op.name == "llvm.getelementptr"):
            element.result.replace_all_uses_with(maps[element.attributes["rawConstantIndices"][0]])
            element.erase()
        if maps:
            pointer.result.replace_all_uses_with(maps[0])
        pointer.erase()
