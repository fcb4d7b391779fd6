"""Shrinking keeps what shows the fault, and a script's arrays read back exactly."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from kerasdebug.diff.reproducer import running
from kerasdebug.diff.reproducer.case import FaultCase, RandomArray, ScriptSide
from kerasdebug.diff.reproducer.script import write_script
from kerasdebug.diff.reproducer.shrinking import shrink

SIDE = ScriptSide("jax", "eager", "float32")
SEEDED = settings(max_examples=60, derandomize=True, deadline=None)


def case_with(x, **constants):
    return FaultCase("A fault.", "return lambda x: x", {"x": x}, constants, (SIDE, SIDE), 0.1)


@SEEDED
@given(arrays.array_shapes(max_dims=4, max_side=7), st.data())
def test_one_bad_element_is_all_that_is_left(shape, data):
    x = np.zeros(shape, "float32")
    x.flat[data.draw(st.integers(0, x.size - 1))] = np.nan

    def shows_fault(case):
        return isinstance(case.inputs["x"], np.ndarray) and np.isnan(case.inputs["x"]).any()

    small = shrink(case_with(x, weight=x), shows_fault)
    assert small.inputs["x"].shape == (1,) * len(shape)
    assert small.constants["weight"].shape == shape


def test_weights_whose_values_do_not_matter_become_one_line():
    weight = np.random.default_rng(0).normal(3, 2, (50, 50)).astype("float32")
    small = shrink(case_with(np.float32([1.23456]), weight=weight), lambda case: True)
    assert isinstance(small.constants["weight"], RandomArray)
    script = write_script(small)
    assert script.data is None
    assert "x = np.array([1.23], " in script.text


@SEEDED
@given(
    arrays.arrays(
        st.sampled_from(["float32", "float64", "int32", "uint8", "bool"]),
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=6),
    )
)
def test_an_array_reads_back_as_it_was(tmp_path_factory, x):
    path = tmp_path_factory.mktemp("script") / "bug.py"
    running.save(write_script(case_with(x)), path)
    names = {"np": np, "__file__": str(path)}
    exec(path.read_text().split("\n\n")[1], names)
    np.testing.assert_array_equal(names["x"], x, strict=True)
