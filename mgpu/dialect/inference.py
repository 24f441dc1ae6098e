"""Layout inference: the cheapest layouts for a module's tiles and storage for its buffers.

Each site picks one of its rule's ways, and each buffer one of its kind's options. The cost is the sum of the ways',
of each op's memory accesses, and of a conversion wherever a use wants another layout than its tile has.
"""

from mgpu.dialect import tiles
from mgpu.dialect.candidates import Candidates
from mgpu.dialect.memory_costs import add_memory_costs
from mgpu.dialect.problem import Problem
from mgpu.dialect.register_costs import add_register_costs
from mgpu.ir.bindings import Operation


def pose(module: Operation, scratch_bytes: int) -> Problem:
    """States the problem for a module in which each warpgroup may use that much more shared memory."""
    walked = list(tiles.walk(module))
    problem = Problem([op for op, _ in walked], Candidates(scratch_bytes))
    add_register_costs(problem, walked)
    add_memory_costs(problem)
    return problem
