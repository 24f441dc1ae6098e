"""The table of ops, and one seeded case: drawing it, running it, and comparing its results."""

import collections
import contextlib
import dataclasses
import itertools
import os
import random
import time
import traceback
import types
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import mgpu

from . import attention, bounds, paths, products, rows
from .choices import Space
from .programs import TRANSFORMS, Program


class Op(NamedTuple):
    # How often it is drawn.
    weight: int
    space: Space
    # Takes the choices as attributes, and a `random.Random` for the sizes.
    build: Callable[..., Program]


OPS = {
    "matmul": Op(36, products.MATMUL, products.matmul),
    "ragged_dot": Op(20, products.RAGGED_DOT, products.ragged_dot),
    "quantized_matmul": Op(6, products.QUANTIZED_MATMUL, products.quantized_matmul),
    "scaled_matmul": Op(2, products.SCALED_MATMUL, products.scaled_matmul),
    "attention": Op(8, attention.ATTENTION, attention.attention),
    "paged_attention": Op(5, attention.PAGED_ATTENTION, attention.paged_attention),
    "softmax": Op(3, rows.SOFTMAX, rows.softmax),
    "cross_entropy": Op(3, rows.CROSS_ENTROPY, rows.cross_entropy),
    "rms_norm": Op(4, rows.RMS_NORM, rows.rms_norm),
    "layer_norm": Op(4, rows.LAYER_NORM, rows.layer_norm),
    "reduce": Op(9, rows.REDUCE, rows.reduce),
}
SPACES = {name: op.space for name, op in OPS.items()} | paths.SPACES


@dataclasses.dataclass
class Case:
    """An op with its choices, a seed for all the rest, and what came of them."""

    seed: int
    op: str
    chosen: dict
    shapes: str = ""
    taken: list[paths.Path] = dataclasses.field(default_factory=list)
    failure: str | None = None
    # The largest error as a share of its bound.
    worst: float = 0
    # The elements of the results, and those whose bound is under a tenth of their result's largest element.
    elements: int = 0
    sharp: int = 0
    seconds: float = 0

    @property
    def name(self):
        """Names the case on any machine. Each choice is a digit."""
        digits = (list(dict.fromkeys(SPACES[self.op].choices[name])).index(x) for name, x in self.chosen.items())
        return f"{self.op}-{''.join(f'{digit:x}' for digit in digits)}-{self.seed}"

    def fail(self, error):
        self.failure = f"{type(error).__name__}: {error}\n{''.join(traceback.format_tb(error.__traceback__))}"

    def features(self):
        """Yields each space that met a ragged tail, each value in it, and each pair of values without its space."""
        for path in (path for path in self.taken if all(path.tails)):
            yield path.space
            yield from ((path.space, value) for value in path.chosen.items())
            yield from map(frozenset, itertools.combinations(path.chosen.items(), 2))

    def pairs(self):
        """Returns the pairs of choices that met a ragged tail, each after its space's name."""
        own = paths.Path(self.op, self.chosen, (any(any(path.tails) for path in self.taken),))
        ragged = (path for path in (own, *self.taken) if all(path.tails))
        return {(path.space, *pair) for path in ragged for pair in SPACES[path.space].pairs_of(path.chosen)}


def draw(seed):
    rng = random.Random(f"choices {seed}")
    (name,) = rng.choices(list(OPS), [op.weight for op in OPS.values()])
    return Case(seed, name, OPS[name].space.draw(rng))


def named(name):
    """Returns the case of that name, or the one that a bare seed draws."""
    if name.isdecimal():
        return draw(int(name))
    try:
        op, digits, seed = name.split("-")
        pairs = zip(OPS[op].space.choices.items(), digits, strict=True)
        return Case(int(seed), op, {key: list(dict.fromkeys(values))[int(x, 16)] for (key, values), x in pairs})
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is neither a seed nor the name of a case, such as {draw(0).name}.") from None


def aimed_at(pair, seed, earlier):
    """Draws a case that may meet a pair. `earlier` lists cases under the keys that `Case.features` gives.

    An op's own choices can simply be set. For a kernel's, a case that met the same values on another target often meets
    them here too. Otherwise each of the op's choices is drawn as naive Bayes says: in proportion to how much likelier
    it was among the cases that met either value.
    """
    rng, (space, *values) = random.Random(f"choices {seed}"), pair
    if space in OPS:
        return Case(seed, space, SPACES[space].complete(dict(values), rng))
    others = frozenset(value for value in values if value[0] != "target")
    if (relatives := earlier[others] if len(others) == 2 else earlier[space, *others]) and rng.random() < 0.5:
        relative, target = (
            rng.choice(relatives),
            dict(values).get("target") or rng.choice(SPACES[space].choices["target"]),
        )
        if chosen := SPACES[relative.op].complete(relative.chosen | {"target": target}, rng):
            return Case(relative.seed, relative.op, chosen)
    groups = [earlier[space], *(earlier[space, value] or earlier[space] for value in values)]
    if not groups[0]:
        return draw(seed)

    def likely(options, feature):
        overall, first, second = (collections.Counter(map(feature, group)) for group in groups)
        return rng.choices(options, [(first[x] + 0.1) * (second[x] + 0.1) / (overall[x] + 1) for x in options])[0]

    op = likely(sorted({case.op for case in groups[0]}), lambda case: case.op)
    groups = [[case for case in group if case.op == op] for group in groups]
    own, chosen = SPACES[op], {}
    for name in sorted(own.choices, key=lambda name: (name != "target", rng.random())):
        wanted = [x for key, x in values if key == name == "target"] or dict.fromkeys(own.choices[name])
        if options := [x for x in wanted if not own.broken_rule(chosen | {name: x}, name)]:
            chosen[name] = likely(options, lambda case, name=name: case.chosen[name])
    # An earlier case's seed brings its sizes, on which paths also depend.
    seeds = [seed, *(rng.choice(group).seed for group in groups[1:] if group)]
    return Case(rng.choice(seeds), op, own.complete(chosen, rng) or own.draw(rng))


@contextlib.contextmanager
def _prepared(case, builds):
    """Yields the case's program, its operands, and the paths that tracing it will take."""
    rng, chosen = random.Random(f"sizes {case.seed}"), types.SimpleNamespace(**case.chosen)
    jax.clear_caches()  # A kernel that is cached is not watched.
    with (
        jax.enable_x64("f64" in case.chosen.values()),
        # With few multiprocessors, small cases take several waves.
        mgpu.target(chosen.target, multiprocessors=rng.choice([None, 16, 8, 8])),
        mock.patch.dict(os.environ, MGPU_CHECK="strict"),
        warnings.catch_warnings(action="ignore", category=mgpu.PerformanceWarning),
    ):
        program = OPS[case.op].build(chosen, rng)
        for name in (chosen.inner, chosen.middle, chosen.outer):
            program = TRANSFORMS[name](program, rng) if name in TRANSFORMS else program
        operands = program.sample((case.seed, 0), (case.seed, 1)).operands
        case.shapes = ", ".join(f"{x.value.dtype}{list(x.value.shape)}" for x in operands)
        with paths.watching(case.seed, builds) as watched:
            yield program, operands, watched


def scout(case):
    """Returns a case with the paths that it would take, and builds no kernel."""
    case = dataclasses.replace(case)
    try:
        with _prepared(case, builds=False) as (program, operands, watched):
            jax.eval_shape(program.ours, *(x.value for x in operands))
        case.taken = list(watched.values())
    except Exception as error:
        case.fail(error)
    return case


def run(case):
    """Runs a case on JAX's default device."""
    case, start = Case(case.seed, case.op, case.chosen), time.process_time()
    try:
        with _prepared(case, builds=True) as (program, operands, watched):
            arrays = [x.poisoned() for x in operands]
            lowered = jax.jit(program.ours).lower(*arrays)
            text = lowered.as_text(debug_info=True)  # JAX has dropped the kernels whose results nothing uses.
            case.taken = [path for scope, path in watched.items() if scope in text]
            results = [np.asarray(x) for x in lowered.compile()(*arrays)]
            expected = bounds.evaluate(program.reference, [x.value for x in operands], program.arithmetic)
        for number, group in enumerate(zip(results, *expected, strict=True)):
            _compare(case, number, *group)
        for path in case.taken:
            for name in SPACES[path.space].choices:
                reason = SPACES[path.space].broken_rule(path.chosen, name)
                assert not reason, f"A path that was declared impossible was taken. The rule: {reason}."
    except Exception as error:
        case.fail(error)
    case.seconds = time.process_time() - start
    return case


@np.errstate(all="ignore")
def _compare(case, number, result, expected, aval):
    assert (result.shape, result.dtype) == (aval.shape, aval.dtype), (
        f"Result {number} is {jax.typeof(result)}, not {aval}."
    )
    actual, value, bound = (np.asarray(x).astype(np.float64) for x in (result, *expected))
    is_known = np.isfinite(bound) & (np.isfinite(value) | (bound == 0))
    is_equal = (actual == value) | (np.isnan(actual) & np.isnan(value))
    share = np.where(is_equal | ~is_known, 0, np.nan_to_num(np.abs(actual - value) / bound, nan=np.inf))
    case.worst = max(case.worst, share.max(initial=0))
    case.elements += share.size
    case.sharp += np.count_nonzero(bound <= np.abs(value[is_known & np.isfinite(value)]).max(initial=0) / 10)
    at = tuple(map(int, np.unravel_index(share.argmax(), share.shape)))
    assert share[at] <= 1, (
        f"{np.count_nonzero(share > 1)} elements of result {number}, {aval.str_short()}, are out of bounds. "
        f"At {at} it is {actual[at]:.9g}, and should be {value[at]:.9g} ± {bound[at]:.3g}."
    )
