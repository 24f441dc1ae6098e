"""The launch description is a stored format: the handlers must refuse what they cannot trust."""

import jax
import numpy as np
import pytest
from small_kernels import X, adder

import mgpu
from mgpu.runtime import native, payload


def call_with(words):
    (compiled,) = mgpu.compile(adder(), X)
    code = compiled.ptx.encode() if jax.default_backend() == "cpu" else compiled.cubin
    launch = np.array(words, np.int64)
    return np.asarray(jax.ffi.ffi_call(native.CALL_TARGET, X)(X, launch=launch, entry=compiled.name, code=code))


def version_1():
    major, minor = mgpu.current_target().capability
    return [1, 10 * major + minor, 1, 1, 1, 128, 1, 1, 1, 1, 1, 0, 2, 0, 512, 2, 512, 0]


def test_version_1_still_runs():
    np.testing.assert_array_equal(call_with(version_1()), X + 1)


@pytest.mark.parametrize(
    "position, word, message",
    [
        (0, payload.FORMAT_VERSION + 1, "Install the release of mgpu that exported it"),
        (3, 65536, "the grid cannot be 65536"),
        (8, 2, "the cluster does not divide the grid"),
        (13, 9, "the buffer role cannot be 9"),
        (14, 4096, "has 512 bytes, not 4096"),
        (17, 1, "ends before the tensor map's buffer"),
    ],
)
def test_damage_is_named(position, word, message):
    words = version_1()
    words[position] = word
    with pytest.raises(Exception, match=message):
        call_with(words)
