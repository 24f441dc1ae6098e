import pytest

import mgpu
from mgpu.ir import types


def trace(body):
    mgpu.as_gpu_kernel(body, (1, 1, 1), (1, 1, 1), (), (), ())


def helper():
    types.c(1000, types.integer(8))


def test_the_innermost_user_line_comes_first_once():
    with pytest.raises(ValueError) as caught:
        trace(lambda ctx, _: trace(lambda ctx, _: helper()))
    assert str(caught.value).startswith(f"{__file__}:{helper.__code__.co_firstlineno + 1}: 1000 is not")


def test_an_error_keeps_its_class_and_fields():
    def body(ctx, _):
        b"\xff".decode()

    with pytest.raises(UnicodeDecodeError) as caught:
        trace(body)
    assert caught.value.args[0] == "utf-8"
    assert f"{__file__}:{body.__code__.co_firstlineno + 1}" in caught.value.__notes__[0]


def test_bad_arguments_point_at_the_caller():
    with pytest.raises(ValueError, match=r"^\S*test_errors.py:\d+: `grid`"):
        mgpu.as_gpu_kernel(helper, (0, 1, 1), (1, 1, 1), (), (), ())


def test_a_generated_method_is_not_taken_for_the_user():
    with pytest.raises(ValueError, match=r"^\S*test_errors.py:\d+: arrival_count"):
        trace(lambda ctx, _: mgpu.Barrier(0))


def test_a_body_with_the_wrong_parameters_is_told_the_right_ones():
    with pytest.raises(TypeError, match="called with 2 arguments: the context"):
        trace(lambda ctx: None)


def test_a_value_that_escapes_its_branch_names_both_lines():
    def body(ctx, _):
        with mgpu.when(mgpu.block_idx() == 0):
            inside = mgpu.block_idx() + 1
        mgpu.debug_print("{}", inside)

    first = body.__code__.co_firstlineno
    with pytest.raises(ValueError, match=rf":{first + 3}: This uses a value that \S*:{first + 2} made inside"):
        mgpu.compile(mgpu.as_gpu_kernel(body, (1, 1, 1), (1, 1, 1), (), (), ()))
