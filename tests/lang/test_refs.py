import numpy as np
import pytest
from one_kernel import array, build, counting, run

import mgpu

X = counting((4, 6, 8))
TILES = mgpu.TileTransform((2, 4))

VIEWS = {
    "slice": (lambda r: mgpu.memref_slice(r, (2, ..., slice(1, 5))), X[2, :, 1:5]),
    "run-time slice": (lambda r: mgpu.memref_slice(r, (mgpu.ds(mgpu.block_idx() + 1, 2), 3)), X[1:3, 3]),
    "transpose": (lambda r: mgpu.memref_transpose(r, (2, 0, 1)), X.transpose(2, 0, 1)),
    "fold": (lambda r: mgpu.memref_fold(mgpu.memref_slice(r, (..., slice(2))), 0, 2), X[..., :2].reshape(24, 2)),
    "unfold": (lambda r: mgpu.memref_unfold(r, 1, (None, 1, 2)), X.reshape(4, 3, 1, 2, 8)),
    "unsqueeze": (lambda r: mgpu.memref_unsqueeze(mgpu.memref_slice(r, (1, 1, 1)), 0), X[1, 1, 1:2]),
    "reshape": (lambda r: mgpu.memref_reshape(mgpu.memref_slice(r, (..., 3)), (1, 8, 3)), X[..., 3].reshape(1, 8, 3)),
    "vector to matrix": (lambda r: mgpu.memref_reshape(mgpu.memref_slice(r, (0, 0)), (2, 4)), X[0, 0].reshape(2, 4)),
    "tiles": (TILES.apply, X.reshape(4, 3, 2, 2, 4).swapaxes(2, 3)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_shows_what_numpy_shows(name):
    make_view, expected = VIEWS[name]

    def body(ctx, x, out, _):
        view, place, rest = make_view(x), [], mgpu.thread_idx()
        for size in reversed(expected.shape):
            rest, position = divmod(rest, size)
            place.insert(0, position)
        with mgpu.when(rest == 0):
            mgpu.memref_store(mgpu.memref_load(view, place), out, place)

    np.testing.assert_array_equal(run(body, (X,), expected, threads=256), expected)


def test_alignment_is_proved_through_views():
    def body(ctx, x, scratch):
        thread = mgpu.thread_idx()
        assert [mgpu.known_alignment(ref) for ref in (x, *scratch)] == [128, 8192, 8192]
        assert mgpu.known_alignment(mgpu.memref_slice(x, (thread, 1, mgpu.ds(2 * thread, 2)))) == 64
        assert mgpu.known_alignment(mgpu.memref_slice(mgpu.memref_transpose(x, (2, 1, 0)), thread)) == 32
        assert mgpu.known_alignment(mgpu.memref_slice(scratch[1], thread)) == 512

    build(body, (X,), (), (array((3,), np.int8), array((4, 16))))


@pytest.mark.parametrize(
    "make_view, error, message",
    [
        (lambda r: mgpu.memref_slice(r, 4), IndexError, "out of bounds for axis 0"),
        (lambda r: mgpu.memref_slice(r, (0, 0, 0, 0)), IndexError, "Too many"),
        (lambda r: mgpu.memref_slice(r, 1.0), TypeError, "must be an integer"),
        (lambda r: mgpu.memref_slice(r, slice(0, 4, 2)), NotImplementedError, "has a step"),
        (lambda r: mgpu.memref_slice(r, (0, 0, slice(1, 3))), ValueError, "must start on a byte"),
        (lambda r: mgpu.memref_slice(r, (0, 0, mgpu.ds(mgpu.thread_idx(), 2))), ValueError, "must start on a byte"),
        (lambda r: mgpu.memref_fold(mgpu.memref_slice(r, (..., slice(4))), 1, 2), ValueError, "not evenly spaced"),
        (lambda r: mgpu.memref_reshape(r, (5, 5)), ValueError, "same elements"),
        (lambda r: mgpu.memref_transpose(r, (0, 0, 1)), ValueError, "not a permutation"),
    ],
)
def test_bad_views_are_refused(make_view, error, message):
    with pytest.raises(error, match=message):
        build(lambda ctx, x, _: make_view(x), (array(X.shape, "int4"),))
