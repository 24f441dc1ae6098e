"""The part of a configuration that a caller may choose, in place of the cost model."""

import dataclasses
from typing import NamedTuple, NoReturn

from mgpu.ops.gemm.config import Config
from mgpu.ops.gemm.problem import Problem


class MatmulConfig(NamedTuple):
    """A block's tile of the result, the cluster that shares operands, and the blocks that share one tile's K."""

    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    splits: int = 1


def choice_of(config: Config) -> MatmulConfig:
    """Returns what sets a configuration apart. The rest follows from the problem."""
    if config.is_swapped:
        return MatmulConfig(config.tile_n, config.tile_m, config.cluster[1], config.cluster[0], config.splits)
    return MatmulConfig(config.tile_m, config.tile_n, *config.cluster, config.splits)


@dataclasses.dataclass(frozen=True)
class Pinned:
    """Picks the configuration that the caller named."""

    wanted: MatmulConfig

    def __call__(self, problem: Problem, configs: list[Config]) -> Config:
        for config in configs:
            if choice_of(config) == self.wanted:
                return config
        raise ValueError(
            f"{self.wanted} does not fit this {problem.m}×{problem.n}×{problem.k} product on this target. "
            f"mgpu.ops.matmul_configs lists those that do, such as {choice_of(configs[0])}."
        )


class SurveyedError(Exception):
    """Carries the configurations out of a trace, whose kernel then need not be built."""

    def __init__(self, configs: list[Config]) -> None:
        super().__init__()
        self.choices = [choice_of(config) for config in configs]


def survey(problem: Problem, configs: list[Config]) -> NoReturn:
    """Picks nothing, and reports what there is to pick."""
    raise SurveyedError(configs)
