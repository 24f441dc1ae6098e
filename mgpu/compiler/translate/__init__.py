"""Translation of a traced kernel to LLVM IR, in one walk. Each `*_ops` module adds its rows to one table."""

import dataclasses
import math
import re

from mgpu.compiler.translate import (  # noqa: F401
    access_ops,
    bounds,
    constants,
    float_ops,
    gpu_ops,
    inline_asm,
    instruction_ops,
    integer_ops,
    llvm_ops,
    math_ops,
    memory,
    memref_ops,
    nvvm_memory_ops,
    nvvm_ops,
    print_ops,
    vector_ops,
)
from mgpu.compiler.translate.builder import Builder
from mgpu.compiler.translate.control_ops import translate_region
from mgpu.compiler.translate.debug_info import DebugInfo
from mgpu.compiler.translate.llvm_types import Val
from mgpu.ir import errors, locations, targets
from mgpu.ir.bindings import Operation
from mgpu.ir.occupancy import block_limits
from mgpu.ir.program import Program

# Not `vprintf`, and not starting like `__assertfail` or libdevice's functions, which share the module.
_ENTRY_NAME = re.compile(r"(?!vprintf$|WARP_SZ$|__|_$)[A-Za-z_][A-Za-z0-9_]*")
_TENSOR_MAP_PARAMETER = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'


@dataclasses.dataclass(frozen=True)
class Translation:
    """A kernel's LLVM IR before optimisation, and what the later stages must know of it."""

    text: str
    libdevice_functions: tuple[str, ...]
    widest_instruction: int  # The most 32-bit registers that one instruction reads or writes.
    debug: DebugInfo


def translate(program: Program, checks_bounds: bool = False) -> Translation:
    """Returns the LLVM IR of a kernel. An op that cannot be translated is an error at the user's line.

    With `checks_bounds` the code also checks its indices, and only the simulator can run it.
    """
    if not _ENTRY_NAME.fullmatch(program.entry):
        raise ValueError(f"{program.entry!r} cannot name a PTX kernel. Give another kernel_name.")
    with program.module.context, targets.tracing_for(program.target):
        errors.verify(program.module.operation)
        function = program.function
        b = Builder(program, DebugInfo(program.entry, locations.source_line(function.location)), checks_bounds)
        parameters = _translate_body(b, function)
    header = f"define ptx_kernel void @{program.entry}({', '.join(parameters)}) {_attributes(program)}"
    body = [f"{header} !dbg {b.debug.subprogram} {{", "entry:", *b.allocas, *map(str, b.lines), "  ret void", "}"]
    libdevice = tuple(name for name in b.globals if name.startswith(math_ops.LIBDEVICE_PREFIX))
    return Translation(
        "\n".join([*b.globals.values(), *body, str(b.debug), ""]), libdevice, b.widest_instruction, b.debug
    )


def _translate_body(b: Builder, function: Operation) -> list[str]:
    """Walks the kernel, and returns the declarations of its parameters."""
    types = function.regions[0].blocks[0].arguments.types
    count = len(types) - len(b.program.tensor_maps)
    buffers = [Val("ptr addrspace(1)", f"%p{position}") for position in range(count)]
    maps = [Val("ptr", f"%p{position}") for position in range(count, len(types))]
    # Not `noalias`: it would let LLVM keep a value across a barrier, while other threads change it.
    parameters = [f"{x.ty} align 16 {x.ref}" for x in buffers]
    parameters += [f"{_TENSOR_MAP_PARAMETER} {x.ref}" for x in maps]
    refs = [memory.ref_at(b, pointer, ty) for pointer, ty in zip(buffers, types, strict=False)]
    translate_region(b, function.regions[0], [*refs, *maps], [])
    return parameters


def _attributes(program: Program) -> str:
    attributes: dict[str, tuple[int, ...]] = {"reqntid": program.block}
    if math.prod(program.cluster) > 1:
        attributes["cluster_dim"] = program.cluster
    if program.launch_registers is not None:
        attributes["maxnreg"] = (program.launch_registers,)
    # ptxas does not know the shared memory. It would save registers for more blocks, by making loads wait their turn.
    is_alone = program.launch_registers is not None or block_limits(program).get("shared memory") == 1
    if program.occupancy or is_alone:
        attributes["minctasm"] = (program.occupancy or 1,)
    spelled = (f'"nvvm.{name}"="{",".join(map(str, values))}"' for name, values in attributes.items())
    return " ".join(["convergent nounwind", *spelled])
