"""Pieces of PTX for small kernels."""

import re

HEADER = ".version 8.7\n.target sm_90a\n.address_size 64\n"
REGISTERS = ".reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<300>; .reg .b64 %d<32>;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"


def kernel(body, parameters="out"):
    """A module with the kernel `main`. %tid.x is in `t`, and each named pointer in a register of its name."""
    names = parameters.split()
    declared = ", ".join(f".param .b64 {name}_" for name in names)
    loads = " ".join(f".reg .b64 {name}; ld.param.b64 {name}, [{name}_];" for name in names)
    start = f".extern .shared .align 1024 .b8 smem[]; .entry main({declared}) {{ {REGISTERS} {loads}"
    return f"{HEADER}{start} .reg .b32 t; mov.u32 t, %tid.x;\n{body}\n}}\n"


def vector(first, count, bank="r"):
    return "{" + ", ".join(f"%{bank}{first + i}" for i in range(count)) + "}"


def wait_on(barrier):
    """Waits for the first phase of an mbarrier."""
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %p0, {barrier}, 0; @!%p0 bra again; }}"


def twin(body, broken):
    """Picks one side of each `[[broken|repaired]]`."""
    return re.sub(r"\[\[(.*?)\|(.*?)\]\]", r"\1" if broken else r"\2", body)


def marked_lines(ptx):
    """The lines that a finding must name are marked `// !`."""
    return {number for number, line in enumerate(ptx.splitlines(), 1) if "// !" in line}
