"""Random bodies for `mgpu.tile.kernel`, as Python text that also runs on NumPy. All values are small whole numbers, so
both must give the same bits.

`python tests/tile/random_kernels.py FIRST STOP TARGET...` runs a range of seeds, and prints each body that fails.
"""

import contextlib
import dataclasses
import itertools
import linecache
import random
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import mgpu

SIZES = (16, 32, 64, 64, 64, 128, 128, 48, 96, 24, 40, 20, 7)
PARAMETERS = "a, b, f, i8, rows, n, own, total"
OVERRIDES = {
    "warpgroups": (1, 2, 2, 3, 4),
    "unit": ("mma.sync",),
    "loads": ("cp.async", "direct"),
    "stores": ("direct",),
    "stages": (1, 2, 3),
    "specialize": (True, False),
    "overlap": (True, False),
    "persistent": (True,),
    "raster": (1, 2),
    "multicast": ("x", "y"),
    "prefetch": (False,),
    "occupancy": (1, 2),
}


@dataclasses.dataclass
class Scope:
    """The f32 tiles and the loaded bf16 tiles by shape, and the integers that an index may use."""

    tiles: list
    loaded: list
    integers: list

    def inner(self, *integers):
        return Scope(list(self.tiles), list(self.loaded), [*self.integers, *integers, *integers])


class Writer:
    def __init__(self, seed):
        self.rng, self.names = random.Random(seed), itertools.count()
        self.sizes = [self.rng.choice(SIZES) for _ in range(self.rng.randint(1, 3))]
        self.lines, self.depth, self.budget = [], 1, self.rng.randint(3, 9)
        scope = Scope([], [], ["x", "y", "n[0]"])
        self.emit("x, y = block_idx('x'), block_idx('y')")
        while self.budget > 0:
            self.statement(scope)
        for tile in scope.tiles[-2:] or [self.tile(scope, self.shape())]:
            self.store(scope, tile)
        self.text = "\n".join([f"def body({PARAMETERS}):", *self.lines, ""])

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    @contextlib.contextmanager
    def nested(self, *header):
        for line in header:
            self.emit(line)
        self.depth += 1
        yield
        self.depth -= 1

    def name(self, expression):
        self.emit(f"{(name := f'v{next(self.names)}')} = {expression}")
        return name

    def shape(self):
        return self.rng.choice(self.sizes), self.rng.choice(self.sizes)

    def start(self, scope):
        step = self.rng.choice((16, 32, 64, 64, 64, 16, 32, 3))
        return f"{self.rng.choice(scope.integers)} * {step}" + self.rng.choice(("", "", "", " + 16", " - 16"))

    def load(self, scope, array, shape):
        rng, kind = self.rng, self.rng.random()
        if kind < 0.25 and array != "own[x, y]":
            return self.load(scope, array, shape[::-1]) + ".T"
        rows, columns = (f"ds({self.start(scope)}, {size})" for size in shape)
        rows = f"rows[{rows}]" if rng.random() < 0.08 else rows
        lead = {"b": f"{rng.choice(scope.integers)}, ", "own[x, y]": "x, y, "}.get(array, "")
        array, index = array.partition("[")[0], f"{lead}{rows}, {columns}"
        if kind > 0.92:
            mask = f"tile.arange({shape[1]}) % 3 != {rng.choice(scope.integers)}"
            return f"tile.load({array}, ({index}), mask={mask}, fill={rng.randint(0, 2)})"
        return f"{array}[{index}]"

    def tile(self, scope, shape):
        """Returns an f32 tile, which is mostly one that exists."""
        if (known := [x for x in scope.tiles if x[1] == shape]) and self.rng.random() < 0.8:
            return self.rng.choice(known[-3:])
        if (known := [x for x in scope.loaded if x[1] == shape]) and self.rng.random() < 0.5:
            return self.name(f"{self.rng.choice(known)[0]}.astype(f32)"), shape
        if self.rng.random() < 0.4:
            return self.name(f"tile.zeros({shape})"), shape
        return self.name(f"{self.load(scope, self.rng.choice(('a', 'f', 'own[x, y]')), shape)}.astype(f32)"), shape

    def operand(self, scope, shape, dtype):
        kind, known = self.rng.random(), [x for x in scope.loaded if x[1] == shape]
        if kind < 0.3:
            is_transposed = self.rng.random() < 0.25
            computed = self.tile(scope, shape[::-1] if is_transposed else shape)[0]
            return f"small({computed}).astype({dtype})" + ".T" * is_transposed
        if dtype != "bf16":
            return self.load(scope, {"f32": "f", "int8": "i8"}[dtype], shape)
        if kind < 0.5 and known:
            return self.rng.choice(known)[0]
        scope.loaded.append((self.name(self.load(scope, self.rng.choice("aab"), shape)), shape))
        return scope.loaded[-1][0]

    def dot(self, scope, shape, total=None):
        k, dtype = self.rng.choice(self.sizes), self.rng.choice(["bf16"] * 10 + ["f32", "int8"])
        operands = f"{self.operand(scope, (shape[0], k), dtype)}, {self.operand(scope, (k, shape[1]), dtype)}"
        if dtype == "int8":
            return self.name(f"tile.dot({operands}).astype(f32) + {total or 0}"), shape
        return self.name(f"tile.dot({operands}, {total})"), shape

    def compute(self, scope, shape):
        rng, (m, n), (x, _) = self.rng, shape, self.tile(scope, shape)
        axis, cut = rng.randint(0, 1), rng.choice((n // 2, n // 2, 3))
        choices = (
            lambda: f"small({x}) + small({self.tile(scope, shape)[0]})",
            lambda: f"small({x}) - small({self.tile(scope, shape[::-1])[0]}).T",
            lambda: f"{x} - {x}.max(axis={axis}, keepdims=True)",
            lambda: f"{x} + small({x}).sum(axis={axis}, keepdims=True)",
            lambda: f"{x} + small({x}).sum()",
            lambda: f"{x} + f[0, ds({self.start(scope)}, {n})]",
            lambda: f"tile.where(tile.arange({m})[:, None] + {self.start(scope)} >= tile.arange({n}), {x}, -1)",
            lambda: f"tile.cumsum(small({x}), {axis})",
            lambda: f"{x} + tile.argmax({x}, {axis}, keepdims=True).astype(f32)",
            lambda: f"tile.concatenate([{x}[:, {cut}:], -{x}[:, :{cut}]], 1)",
            lambda: f"{self.tile(scope, shape[::-1])[0]}.reshape({m}, {n})",
        )
        return self.name(rng.choice(choices)()), shape

    def store(self, scope, tile):
        (name, (m, n)), kind = tile, self.rng.random()
        window = f"ds({self.start(scope)}, {m}), ds({self.start(scope)}, {n})"
        if kind < 0.2:
            self.emit(f"tile.store(total, ({window}), small({name}), atomic='add')")
        elif kind < 0.3:
            self.emit(f"tile.store(own, (x, y, {window}), {name}, mask={name} > 0)")
        elif kind < 0.4:
            self.emit(f"own[x, y, {m + 2} - tile.arange({m}), ds({self.start(scope)}, {n})] = {name}")
        else:
            self.emit(f"own[x, y, {window}] = {name}")

    def condition(self, scope):
        if self.rng.random() < 0.15:
            return f"small({self.tile(scope, self.shape())[0]}).sum() > 0"
        return f"({self.rng.choice(scope.integers)} + {self.rng.randint(0, 1)}) % 2 == 0"

    def statements(self, scope, most):
        for _ in range(self.rng.randint(0, most)):
            self.statement(scope)

    def update(self, scope, carry, carries):
        """Returns a carry's next value, mostly in one of the ways that a matmul or attention has."""
        (name, shape), kind = carry, self.rng.random()
        if kind < 0.07:
            return self.rng.choice([other for other, alike in carries if alike == shape])
        if kind < 0.2:
            return self.name(f"small({self.compute(scope, shape)[0]} + {name})")
        total = self.name(f"small({name}) + 1") if kind < 0.45 else name
        return self.dot(scope, shape, self.dot(scope, shape, total)[0] if kind > 0.85 else total)[0]

    def loop(self, scope):
        rng, number = self.rng, next(self.names)
        starts = [self.tile(scope, self.shape()) for _ in range(rng.choice((1, 1, 2)))]
        carries = [(f"c{number}_{i}", shape) for i, (_, shape) in enumerate(starts)]
        given, names = ("".join(f"{name}, " for name, _ in group) for group in (starts, carries))
        bound = rng.choice(("0", "1", "2", "3", "5", "5", "n[1]", "n[2]", "n[3]", "x + 1", "y + n[1]"))
        inner, is_while = scope.inner(f"k{number}"), rng.random() < 0.15
        inner.tiles += carries * (rng.random() < 0.4)
        header = [f"@fori({bound}, ({given}), start={rng.choice('0001')})", f"def loop{number}(k{number}, carry):"]
        with self.nested(*([f"def loop{number}(carry):"] if is_while else header)):
            self.emit(f"{f'k{number}, ' * is_while}{names}= carry")
            self.statements(inner, 2)
            updated = "".join(f"{self.update(inner, carry, carries)}, " for carry in carries)
            self.emit(f"return {f'k{number} + 1, ' * is_while}{updated}")
        if is_while:
            self.emit(f"_, {names}= while_loop(lambda carry: carry[0] < {bound}, loop{number}, (0, {given}))")
        else:
            self.emit(f"{names}= loop{number}.results")
        scope.tiles += carries

    def branch(self, scope):
        shape, number, condition = self.shape(), next(self.names), self.condition(scope)
        for side in ("yes", "no"):
            with self.nested(f"def {side}{number}():"):
                self.statements(inner := scope.inner(), 1)
                self.emit(f"return {self.rng.choice((self.dot, self.tile, self.compute))(inner, shape)[0]}")
        scope.tiles.append((self.name(f"if_else({condition}, yes{number}, no{number})"), shape))

    def statement(self, scope):
        self.budget -= 1
        kind, shape = self.rng.random() + (0.45 if self.depth > 2 or self.budget < 0 else 0), self.shape()
        if kind < 0.35:
            self.loop(scope)
        elif kind < 0.45:
            self.branch(scope)
        elif kind < 0.55 and scope.tiles:
            self.store(scope, scope.tiles[-1])
        elif kind < 0.8 or kind > 1.2:
            scope.tiles.append(self.dot(scope, shape, self.tile(scope, shape)[0] if self.rng.random() < 0.4 else None))
        else:
            scope.tiles.append(self.compute(scope, shape))


class NumpyRef:
    """An array whose reads past the edges give a fill, and whose writes there are dropped."""

    def __init__(self, array):
        self.array = array

    def _positions(self, index):
        index = index if isinstance(index, tuple) else (index,)
        lines = [np.arange(x.length) + x.base if isinstance(x, mgpu.DynamicSlice) else np.asarray(x) for x in index]
        shape = tuple(len(line) for line in lines if line.ndim)
        grids = [x.reshape(shape) for x in np.meshgrid(*lines, indexing="ij")]
        return grids, np.all([(x >= 0) & (x < size) for x, size in zip(grids, self.array.shape, strict=True)], axis=0)

    def load(self, index, mask=True, fill=0):
        grids, inside = self._positions(index)
        values = self.array[tuple(np.where(inside, x, 0) for x in grids)]
        return np.where(inside & mask, values, np.array(fill, self.array.dtype))[()]

    def store(self, index, value, mask=True, atomic=None):
        grids, inside = self._positions(index)
        chosen = tuple(x[inside & mask] for x in grids)
        self.array[chosen] = value[inside & mask] + (self.array[chosen] if atomic else 0)

    __getitem__, __setitem__ = load, store


def _numpy_fori(bound, carries, start):
    def run(body):
        results = carries
        for k in range(start, bound):
            results = body(k, results)
        return types.SimpleNamespace(results=results)

    return run


def _numpy_while(cond, body, carry):
    while cond(carry):
        carry = body(carry)
    return carry


def _namespace(tile, **control):
    dtypes = {"f32": np.float32, "bf16": jnp.bfloat16, "int8": np.int8}
    return (
        {"tile": tile, "ds": mgpu.ds, "small": lambda x: (x.astype(np.int32) & 7).astype(np.float32) - 4}
        | dtypes
        | control
    )


def _on_numpy(text, grid, arguments):
    def dot(a, b, total=None):
        return a.astype(np.float32) @ b.astype(np.float32) + (0 if total is None else total)

    own = {
        "dot": dot,
        "load": NumpyRef.load,
        "store": NumpyRef.store,
        "zeros": lambda shape: np.zeros(shape, np.float32),
    }
    tile = types.SimpleNamespace(
        **own, **{x: getattr(np, x) for x in ("arange", "where", "cumsum", "argmax", "concatenate")}
    )
    refs, point = [NumpyRef(np.array(x)) for x in arguments], {}
    control = {"fori": _numpy_fori, "while_loop": _numpy_while, "if_else": lambda c, yes, no: yes() if c else no()}
    exec(text, names := _namespace(tile, block_idx=point.get, **control))
    for point["x"], point["y"] in np.ndindex(grid):
        names["body"](*refs)
    return [ref.array for ref in refs[-2:]]


def _arguments(seed, grid):
    rng = np.random.default_rng(seed)

    def array(dtype, *leading):
        columns = rng.choice((96, 144, 208, 256, 256, 101))
        return rng.integers(-3, 4, (*leading, rng.integers(90, 260), columns)).astype(dtype)

    inputs = array(jnp.bfloat16), array(jnp.bfloat16, 3), array(np.float32), array(np.int8)
    indices = rng.integers(-5, 200, 300).astype(np.int32), np.array([1, 3, 0, 1], np.int32)
    return *inputs, *indices, array(np.float32, *grid), array(np.float32)


def _results(kernel, arguments, seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mgpu.PerformanceWarning)
        if jax.default_backend() != "cpu":
            return kernel(*arguments)
        report = mgpu.sim.check(kernel, *arguments, seed=seed % 2 * seed)
    assert not report.findings, str(report)
    return report.outputs


def run(seed):
    """Runs one body for the current target. Returns False if its tiles do not fit, and raises if it is wrong."""
    text, rng = Writer(seed).text, random.Random(seed)
    grid, file = rng.choice(((1, 1), (2, 1), (1, 2), (2, 2), (3, 2))), f"/random_kernel_{seed}.py"
    options = {name: rng.choice(values) for name, values in OVERRIDES.items() if rng.random() < 0.15}
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    control = {name: getattr(mgpu, name) for name in ("fori", "while_loop", "if_else", "block_idx")}
    exec(compile(text, file, "exec"), names := _namespace(mgpu.tile, __file__=file, **control))
    arguments = _arguments(seed, grid)
    while True:
        try:
            results = _results(
                mgpu.tile.kernel(names["body"], grid=grid, out_shape=(), inouts=2, **options), arguments, seed
            )
            break
        except ValueError as error:
            # An override that a body cannot have is refused by name.
            is_too_large = "do not fit" in str(error) or "shared memory, and none is left" in str(error)
            refused = [name for name in options if is_too_large or f"Leave out `{name}`" in str(error)]
            if refused:
                del options[refused[0]]
            elif is_too_large:
                return False
            else:
                raise
    for result, expected in zip(results, _on_numpy(text, grid, arguments), strict=True):
        np.testing.assert_array_equal(result, expected, err_msg=str(options))
    return True


def main():
    first, stop, *targets = sys.argv[1:]
    counts = {"passed": 0, "did not fit": 0, "failed": 0}
    for seed, target in itertools.product(range(int(first), int(stop)), targets):
        try:
            # With two multiprocessors, small grids take several waves, as large ones do on a whole GPU.
            with mgpu.target(target, multiprocessors=2):
                counts["passed" if run(seed) else "did not fit"] += 1
        except Exception as error:
            counts["failed"] += 1
            print(f"Seed {seed} on {target}: {type(error).__name__}: {error}\n{Writer(seed).text}", flush=True)
        jax.clear_caches()
    print(", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
