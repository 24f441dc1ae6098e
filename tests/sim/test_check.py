"""`mgpu.sim.check`, and what ordinary calls do with findings."""

import inspect
import os
import signal
import threading

import jax
import numpy as np
import pytest

import mgpu

X = np.arange(128, dtype=np.int32)
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the broken kernels must not reach a GPU")


def launch(body, scratch=X):
    return mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), X, X, scratch)


def lines_of(function, *offsets):
    return {(__file__, inspect.getsourcelines(function)[1] + offset) for offset in offsets}


def reverse_without_barrier(ctx, x, out, shared):
    mgpu.memref_store(mgpu.memref_load(x, mgpu.thread_idx()), shared, mgpu.thread_idx())
    mgpu.memref_store(mgpu.memref_load(shared, 127 - mgpu.thread_idx()), out, mgpu.thread_idx())


def gather(ctx, x, out, shared):
    mgpu.memref_store(mgpu.memref_load(x, mgpu.memref_load(x, mgpu.thread_idx())), out, mgpu.thread_idx())


def test_check_sees_every_kernel_of_a_jitted_function():
    racy, clean = launch(reverse_without_barrier), launch(gather)
    report = mgpu.sim.check(
        jax.jit(lambda x: (clean(x) + 1, racy(x)), donate_argnums=0), jax.numpy.array(X), schedules=2
    )
    np.testing.assert_array_equal(report.outputs[0], X + 1)
    (race,) = (finding for finding in report.findings if finding.kind == "race")
    assert set(race.locations) == lines_of(reverse_without_barrier, 1, 2)
    assert str(race) in str(report)


def test_blocks_on_different_cores_may_store_equal_values():
    def body(ctx, x, out, _):
        with mgpu.loop(512, unroll=False) as row:
            mgpu.memref_store(row.astype(np.int32), out, (row, mgpu.thread_idx()))

    kernel = mgpu.as_gpu_kernel(body, (4, 1, 1), (128, 1, 1), X, np.tile(X, (512, 1)), ())
    assert not any(mgpu.sim.check(kernel, X).findings for _ in range(30))


def test_check_reports_a_fault_and_passes_on_other_errors():
    report = mgpu.sim.check(launch(gather), X + 1)
    assert report.outputs is None
    assert [(f.kind, set(f.locations)) for f in report.findings] == [("out-of-bounds", lines_of(gather, 1))]
    with pytest.raises(ValueError, match="shape"):
        mgpu.sim.check(launch(gather), X[:5])


def test_a_check_inside_a_check_is_refused():
    kernel = launch(gather)
    with pytest.raises(RuntimeError, match="itself being checked"):
        mgpu.sim.check(lambda x: mgpu.sim.check(kernel, x), X)
    assert mgpu.sim.check(kernel, X).launches == 1


@pytest.mark.parametrize("mode", ["warn", "off"])
def test_a_fault_raises_and_the_process_lives_on(mode, monkeypatch):
    monkeypatch.setenv("MGPU_CHECK", mode)
    kernel = launch(gather)
    with pytest.raises(Exception, match=r"\[out-of-bounds\] .*test_check.py:\d+: .* bytes 512..515 of input 0"):
        kernel(X + 1).block_until_ready()
    np.testing.assert_array_equal(kernel(X), X)


def test_a_hazard_warns_once_raises_if_strict_and_is_ignored_if_off(monkeypatch, capfd):
    kernel = launch(reverse_without_barrier)
    for mode, warnings in [("off", 0), ("warn", 1), ("warn", 0)]:
        monkeypatch.setenv("MGPU_CHECK", mode)
        kernel(X).block_until_ready()
        assert capfd.readouterr().err.count("mgpu warning: [race]") == warnings
    for mode, message in [("strict", r"\[race\]"), ("loud", "MGPU_CHECK must be")]:
        monkeypatch.setenv("MGPU_CHECK", mode)
        with pytest.raises(Exception, match=message):
            kernel(X).block_until_ready()


def count_up_to_the_input(ctx, x, out, shared):
    limit = mgpu.memref_load(x, 0)
    mgpu.memref_store(mgpu.while_loop(lambda i: i != limit, lambda i: (i * 5 + 2) | 1, mgpu.c(0, np.int32)), out, 0)


@pytest.fixture
def ctrl_c_raises():
    """A process that a shell starts in the background ignores the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_stops_a_simulation(monkeypatch, ctrl_c_raises):
    kernel, endless = launch(count_up_to_the_input), X + 2
    kernel(X).block_until_ready()
    monkeypatch.setenv("MGPU_STEP_LIMIT", "1000")
    with pytest.raises(Exception, match="still running after 1000 instructions"):
        kernel(endless).block_until_ready()
    monkeypatch.delenv("MGPU_STEP_LIMIT")
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        mgpu.sim.check(kernel, endless)
    monkeypatch.setenv("MGPU_CHECK", "strict")
    with pytest.raises(Exception, match=r"\[race\]"):
        launch(reverse_without_barrier)(X).block_until_ready()
