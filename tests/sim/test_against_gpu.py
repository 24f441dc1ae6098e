"""The GPU is the judge: each instruction gives the same bits there and in the simulator. Needs a Hopper GPU."""

import numpy as np
import pytest
from instruction_forms import FORMS, as_reals, width_of
from launches import driver
from unit_launches import VARIANTS


def disagreements(form, simulated, real):
    """NaNs to or from f64 may differ in payload, and approximate instructions by their documented error."""
    differs = simulated != real
    if form.opcode.startswith(("div", "rem")) and form.result[0] in "us":
        differs &= form.inputs()[1] != 0  # Division by zero is unspecified.
    ours, theirs = as_reals(form.result, simulated), as_reals(form.result, real)
    if ours is not None and (any(form.error) or "f64" in form.opcode):
        alike = np.isnan(ours) & np.isnan(theirs) | (ours == theirs) & (np.signbit(ours) == np.signbit(theirs))
        if any(form.error):
            alike |= np.isclose(ours, theirs, *form.error)
        differs &= ~alike.all(axis=1)
    return np.flatnonzero(differs)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_instruction(form):
    driver()
    launch = form.launch()
    simulated, real = launch.outputs()[0], launch.outputs_on_gpu()[0]
    digits = width_of(form.result) // 4
    assert not [
        f"{[hex(values[i]) for values in form.inputs()]} gives {simulated[i]:0{digits}x}, not {real[i]:0{digits}x}"
        for i in disagreements(form, simulated, real)[:5]
    ]


@pytest.mark.parametrize("name", VARIANTS)
def test_unit(name):
    driver()
    launch = VARIANTS[name]()
    for simulated, real in zip(launch.outputs(), launch.outputs_on_gpu(), strict=True):
        np.testing.assert_array_equal(simulated.view(np.uint8), real.view(np.uint8))
