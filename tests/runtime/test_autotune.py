import json
import pathlib
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tuned_kernels
from jax.sharding import PartitionSpec
from numpy.testing import assert_array_equal
from small_kernels import array
from tuned_kernels import X, double, tuned_double

import mgpu
from mgpu.compiler import assembler
from mgpu.runtime.tuning import bench, search
from mgpu.runtime.tuning.call import Call
from mgpu.runtime.tuning.results import Trial

ON_GPU = jax.default_backend() != "cpu"


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("MGPU_AUTOTUNE_DIR", str(tmp_path / "tuned"))
    return tmp_path / "tuned"


@pytest.fixture
def tried(monkeypatch):
    """Passes every candidate without a child process, and lists them."""
    configs = []

    class Lenient:
        __init__ = expect = close = lambda *_: None

        def try_out(self, config, program):
            configs.append(config)
            return Trial(config, "ok")

    monkeypatch.setattr(search, "Judge", Lenient)
    with jax.default_device(jax.devices("cpu")[0]):
        yield configs


def verdicts(tuning):
    return {trial.config: trial.verdict for trial in tuning.trials}


def test_wrong_and_unfit_candidates_are_dropped_under_jit_and_the_winner_is_remembered(capfd, monkeypatch):
    expected = {"wrong": "wrong", "too large": "refused", 256: "ok", "skips a tile": "wrong", "traps": "failed"}
    expected[512] = "ok"
    tuned = tuned_double(list(expected))
    assert_array_equal(jax.jit(tuned)(X), 2 * X)
    tuning = tuned.tune(X)
    assert verdicts(tuning) == expected and tuning.config in (256, 512)
    assert all((trial.milliseconds is not None) == (ON_GPU and trial.verdict == "ok") for trial in tuning.trials)
    printed = capfd.readouterr().err
    assert "[2/6] 'too large': refused" in printed and "512 of 4,096 elements of result 0 differ" in printed
    assert ("would mean nothing" in printed) != ON_GPU
    monkeypatch.setattr(search, "Judge", None)
    assert tuned_double(list(expected)).tune(array(4096)) == tuning and not capfd.readouterr().err


def test_candidates_that_hang_are_survived():
    tuning = tuned_double(["deadlocks", "never ends", 128], timeout=2).tune(X)
    assert verdicts(tuning) == {"deadlocks": "hung" if ON_GPU else "failed", "never ends": "hung", 128: "ok"}
    assert tuning.config == 128 and (ON_GPU or "[deadlock]" in tuning.trials[0].reason)


def test_after_a_kill_during_a_hang_tuning_goes_on_where_it_was(folder, tried):
    command = [sys.executable, tuned_kernels.__file__, "wrong", "128", "never ends", "256"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_PLATFORMS", "cpu")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert any("[2/4]" in line for line in process.stderr)
            process.send_signal(signal.SIGKILL)
    (stored,) = (json.loads(path.read_text()) for path in folder.glob("*.json"))
    assert (stored["version"], stored["winner"], len(stored["trials"])) == (1, None, 2)
    tuning = tuned_double(["wrong", 128, "never ends", 256]).tune(X)
    assert tried == ["never ends", 256] and tuning.config == 128


def test_when_nothing_works_the_error_says_why_and_nothing_is_remembered(folder):
    def misshapen(x, *, config):
        return x[:config] if config == 1 else double(x, config=config)

    with pytest.raises(ValueError, match=r"(?s)test_autotune.py:\d+: No configuration .*shared memory.*float32\[1\]"):
        mgpu.autotune(misshapen, configs=["too large", 1], reference=lambda x: 2 * x)(X)
    assert [json.loads(path.read_text())["trials"] for path in folder.glob("*.json")] == [[]]


def test_a_reference_that_checks_nothing_is_refused():
    with pytest.raises(RuntimeError, match="no number to compare"):
        mgpu.autotune(double, configs=[128], reference=lambda x: jnp.sqrt(-1 - x * x))(X)


def test_ptxas_runs_on_several_candidates_at_once(tried, monkeypatch):
    meeting, assemble = threading.Barrier(2, timeout=60), assembler.assemble
    monkeypatch.setattr(assembler, "assemble", lambda *arguments: (meeting.wait(), assemble(*arguments))[1])
    assert verdicts(tuned_double([384, 640]).tune(X[:1920])) == {384: "ok", 640: "ok"}


def test_what_changes_the_problem_tunes_again(tried):
    def tunes(x=X, configs=(128, 256), reference=lambda x, factor: x, other=256, factor=1.0, **options):
        def function(x, *, factor, config):
            return factor * double(x, config=other if config == 256 else config)

        tried.clear()
        mgpu.autotune(function, configs=configs, reference=reference, **options).tune(x, factor=factor)
        return bool(tried)

    assert tunes() and not tunes() and not tunes(X + 1)
    assert tunes(X[:1024]) and tunes(factor=2.0) and tunes(configs=(128, 512)) and tunes(tolerance=0.5)
    assert tunes(reference=lambda x, factor: -x)
    with mgpu.target("sm_100a"):
        assert tunes()
    assert tunes(configs=(256,)) and tunes(configs=(256,), other=512) and not tunes(configs=(256,))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"winner": 0', '"winner": 7'),
        lambda text: text.replace('"config": 0', '"config": -1'),
        lambda text: text.replace(json.loads(text)["trials"][0]["code"], "edited"),
    ],
)
def test_a_damaged_or_outdated_file_is_not_believed(tried, damage):
    path = tuned_double([128]).tune(X).path
    path.write_text(damage(path.read_text()))
    assert tuned_double([128]).tune(X).config == 128 and tried == [128, 128]


def test_a_folder_that_cannot_be_written_costs_only_time(folder, tried):
    folder.write_text("A file is in the way.")
    tuned = tuned_double([128])
    with pytest.warns(UserWarning, match="cannot store"):
        assert tuned.tune(X).path is None
    assert_array_equal(tuned(X), 2 * X)
    assert tried == [128]


def test_a_functions_name_stays_in_its_folder(folder, tried):
    def function(x, *, config):
        return x

    function.__name__ = "../" * 200 + "\0x"
    assert mgpu.autotune(function, configs=[1], reference=jnp.abs).tune(X).path.parent == folder


def test_pytrees_and_keywords_under_vmap_and_shard_map(tried):
    @mgpu.autotune(configs=lambda pair, **_: [len(pair["a"]) // 2], reference=lambda pair, shift, sign: [pair["a"]])
    def function(pair, *, shift, sign, config):
        return [double(pair["a"] + sign * pair["b"], config=config) + shift]

    def mapped(x):
        return jax.vmap(lambda row: function({"a": row, "b": 3 * row}, shift=row[1], sign=-1)[0])(x)

    rows = X[:512].reshape(2, 256)
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:1])):
        result = jax.jit(jax.shard_map(mapped, in_specs=PartitionSpec("x"), out_specs=PartitionSpec("x")))(rows)
    assert_array_equal(result, -4 * rows + rows[:, 1:2])
    assert tried == [128]


def test_the_librarys_matmul_with_traced_scales(tried):
    ops, a = mgpu.ops, np.ones((64, 64), jnp.float8_e4m3fn)
    tuned = mgpu.autotune(ops.matmul, configs=lambda *x, **y: ops.matmul_configs(*x, **y)[1:2], reference=ops.matmul)
    assert_array_equal(jax.jit(lambda scale: tuned(a, a, a_scale=scale))(X[:64, None])[:, 0], 64 * X[:64])
    assert len(tried) == 1


def test_what_tracing_hides_is_asked_for_at_the_users_line(tried):
    def closure(weight):
        return mgpu.autotune(lambda x, config: x * weight, configs=[1], reference=lambda x: x * weight)(X)

    with pytest.raises(TypeError, match=r"test_autotune.py:\d+: .* closes over a traced array"):
        jax.jit(closure)(X)
    with pytest.raises(TypeError, match=r"test_autotune.py:\d+: .* needs values for the argument of int32\[2\]"):
        jax.jit(mgpu.autotune(lambda x, config: x, configs=[1], reference=lambda x: x))(np.int32([1, 0]))


def test_the_fastest_wins_a_final_in_which_a_rare_error_still_counts(tried, monkeypatch):
    times = {"cold": [1.0, *[1.2] * 9], "flaky": [0.99, 0.9, None], "steady": [1.05] * 10, "slow": [2.0]}

    def try_out(_, config, program):
        time = times[config].pop(0)
        return Trial(config, "wrong" if time is None else "ok", time)

    class Gpu:
        device_kind, core_count = "some GPU", 1

    monkeypatch.setattr(search.Judge, "try_out", try_out)
    monkeypatch.setattr(mgpu.runtime.devices, "gpu_in_use", Gpu)
    monkeypatch.setattr(mgpu.runtime.devices, "current_target", lambda: mgpu.runtime.devices.target_for(None))
    monkeypatch.setattr(Call, "settings", lambda _: mgpu.target("sm_90a"))
    tuning = mgpu.autotune(lambda x, config: x, configs=list(times), reference=lambda x: x).tune(X)
    assert tuning.config == "steady" and verdicts(tuning)["flaky"] == "wrong"
    assert "some_GPU" in pathlib.Path(tuning.path).name


@pytest.mark.parametrize(
    "result, expected, wrong",
    [
        (np.float32([1e-5, 1.0001, np.nan, np.inf]), np.float32([0, 1, np.nan, np.inf]), 0),
        (np.float32([1e-2, 1.01, 1, -np.inf]), np.float32([0, 1, np.nan, np.inf]), 4),
        (np.float32([2e-9, 1e-9]), np.float32([1e-9, 1e-9]), 1),
        (np.array([1.01, 1.1], jnp.bfloat16), np.array([1, 1], jnp.bfloat16), 1),
        (np.int32([1 << 30, 0]), np.int32([(1 << 30) + 1, 0]), 1),
    ],
)
def test_which_elements_count_as_wrong(result, expected, wrong):
    assert bench._differences(result, expected, None)[0] == wrong


def test_samples_are_random_but_for_indices():
    indices = np.int32([3, 1])
    kinds = [np.zeros(64, dtype) for dtype in (jnp.bfloat16, jnp.float8_e8m0fnu, jnp.int4, np.uint8, bool)]
    call, arrays = Call.of((*kinds, indices), {})
    *drawn, kept = call.samples(arrays, None)
    assert [x.dtype for x in drawn] == [x.dtype for x in kinds] and kept.tolist() == [3, 1]
    assert all(np.ptp(x.astype(np.float32)) > 0 for x in drawn)
    call, arrays = Call.of((array(2, dtype=np.int32),), {})
    assert call.samples(arrays, lambda shape: indices)[0].tolist() == [3, 1]
    with pytest.raises(TypeError, match=r"must return arrays of \(int32\[2\]\)"):
        call.samples(arrays, lambda shape: X)


@pytest.mark.parametrize(
    "options, keywords, message",
    [
        ({"configs": []}, {}, "`configs` is empty"),
        ({"configs": {"tile": [1, 2]}}, {}, "must be a list"),
        ({"reference": X}, {}, "`reference` must be a function"),
        ({"timeout": 0}, {}, "`timeout` must be above 0"),
        ({"tolerance": np.nan}, {}, "`tolerance` must be a finite number"),
        ({}, {"config": 128}, "autotune chooses `config`"),
        ({}, {"axes": {1}}, "must be hashable"),
    ],
)
def test_misuse(options, keywords, message):
    with pytest.raises((TypeError, ValueError), match=rf"test_autotune.py:\d+: .*{message}"):
        mgpu.autotune(double, **{"configs": [128], "reference": jnp.abs} | options)(X, **keywords)
