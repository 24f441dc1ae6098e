"""Checks mgpu.ops and mgpu.fuse against f64: on the GPU if there is one, and otherwise in the simulator."""

import argparse
import collections
import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os
import random
import shelve
import time

import jax

import mgpu
from mgpu.ir.targets import TARGETS

from . import cases

# Many processes share the machine, and each case's kernels are new.
_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OPENBLAS_NUM_THREADS": "1", "MGPU_CACHE_SIZE": "0"}


def _machine():
    """Returns the device's name, and the targets that it runs."""
    if jax.default_backend() == "cpu":
        return "the simulator", set(TARGETS)
    own = mgpu.current_target()
    earlier = (name for name, x in TARGETS.items() if x.is_portable and x.capability < own.capability)
    return f"an {jax.devices()[0].device_kind}", {own.name, *earlier}


def _pairs(name, targets):
    return {(name, *pair) for pair in cases.SPACES[name].pairs(targets)}


def _words(chosen):
    return ", ".join(f"{name}={value}" for name, value in chosen if value != "none")


def _describe(case):
    lines = [f"{case.name}: {case.shapes}; {_words(case.chosen.items())}"]
    return "\n".join([*lines, *(f"  {path.space}: {_words(path.chosen.items())}" for path in case.taken)])


def _as_they_finish(pool, function, waiting, jobs):
    """Yields results. It takes the next case only when a process is about to need one."""
    running = set()
    while running := running | {
        pool.submit(function, case) for case in itertools.islice(waiting, 2 * jobs - len(running))
    }:
        finished, running = concurrent.futures.wait(running, return_when="FIRST_COMPLETED")
        yield from (future.result() for future in finished)


def _report(done, wanted, unmet):
    print("op                cases  failed  seconds each  largest error / bound  elements with a sharp bound")
    for op in cases.OPS:
        if own := [case for case in done if case.op == op]:
            failed, worst = sum(bool(case.failure) for case in own), max(case.worst for case in own)
            sharp = sum(case.sharp / max(1, case.elements) for case in own) / len(own)
            seconds = sum(case.seconds for case in own) / len(own)
            print(f"{op:16} {len(own):6} {failed:7} {seconds:13.2f} {worst:22.3g} {sharp:28.0%}")
    launches = collections.Counter(path.space for case in done for path in case.taken)
    print("Kernels run:", ", ".join(f"{name} {count:,}" for name, count in launches.most_common()))
    for space, *pair in sorted(unmet, key=str):
        print(f"Not met: {space}: {', '.join(f'{name}={value}' for name, value in pair)}")
    failed = sum(bool(case.failure) for case in done)
    print(
        f"{len(done):,} cases, {failed:,} failed. {len(wanted - unmet):,} of {len(wanted):,} pairs met a ragged tail."
    )
    return failed


def _run_many(options, pool, record):
    """Runs cases until there are enough, and every pair has met. `record` keeps those that pass, by name."""
    (device, targets), deadline = pool.submit(_machine).result(), time.monotonic() + options.seconds
    print(f"Running on {device}, with jax {jax.__version__}.", flush=True)
    spaces = [pool.submit(_pairs, name, targets) for name in cases.SPACES]
    wanted = set().union(*(future.result() for future in spaces))
    unmet, done, earlier = set(wanted), [], collections.defaultdict(list)
    seeds = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(options.first))

    def learned(case):
        for feature in case.features():
            earlier[feature].append(case)
        return case

    def in_parallel(function, drawn):
        runnable = (case for case in drawn if case.chosen["target"] in targets and time.monotonic() < deadline)
        return map(learned, _as_they_finish(pool, function, runnable, options.jobs))

    def run(drawn):
        for case in in_parallel(cases.run, drawn):
            done.append(case)
            if case.failure:
                print(f"{_describe(case)}\n  FAILED: {case.failure.splitlines()[0][:400]}", flush=True)
            else:
                unmet.difference_update(case.pairs())
                record[case.name] = case
            if len(done) % 500 == 0:
                print(f"{len(done):,} cases have run, and {len(unmet):,} pairs are left.", flush=True)

    done += map(learned, record.values())
    unmet.difference_update(*(case.pairs() for case in done))
    ops = options.op or cases.OPS
    drawn = (
        case
        for case in map(cases.draw, seeds)
        if case.op in ops and case.chosen["target"] in targets and case.name not in record
    )
    run(itertools.islice(drawn, max(0, options.cases // 2 - len(done))))
    # Further cases are aimed at the pairs that are left. Each is only traced at first, and run if it meets one.
    scouts = itertools.islice(seeds, options.scouts)
    while unmet and (batch := list(itertools.islice(scouts, 30 * options.jobs))):
        goals, left, useful = sorted(unmet, key=str), set(unmet), []
        aimed = (cases.aimed_at(random.Random(seed).choice(goals), seed, earlier) for seed in batch)
        for case in sorted(in_parallel(cases.scout, aimed), key=lambda case: -len(unmet & case.pairs())):
            useful += [case] if case.failure or left & case.pairs() else []
            left -= case.pairs()
        run(useful)
    run(itertools.islice(drawn, max(0, options.cases - len(done))))
    return 1 if _report(done, wanted, unmet) or (unmet and options.scouts) else 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases of these names or seeds, and show their paths")
    parser.add_argument("--cases", type=int, default=5000, help="the fewest to run")
    parser.add_argument(
        "--scouts", type=int, default=50_000, help="the most further cases to trace in search of unmet pairs"
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--op", action="append", choices=list(cases.OPS), help="draw only this op")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count()), help="how many processes to use")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    parser.add_argument("--record", help="a file that keeps the cases that pass, so that a later run goes on from them")
    options = parser.parse_args()
    os.environ.update(_ENVIRONMENT)
    if not options.names:
        with (
            concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool,
            shelve.open(options.record) if options.record else contextlib.nullcontext({}) as record,
        ):
            return _run_many(options, pool, record)
    failed = False
    try:
        named = list(map(cases.named, options.names))
    except ValueError as error:
        parser.error(str(error))
    for case in map(cases.run, named):
        print(_describe(case), case.failure or f"  The largest error is {case.worst:.2g} of its bound.", sep="\n")
        failed |= bool(case.failure)
    return int(failed)
