"""Ways to look at a cure and its file that don't go through `cure`."""

import numpy as np

import kerasdebug as kd


def error_of(found, expected):
    found, expected = np.float64(found), np.float64(expected)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_cured_by_the_fewest(cure, model, x, target, y=None):
    def passes(keep):
        return kd.compare(model, x, target, y=y, keep_float32=keep).ok

    cure.report.assert_ok()
    assert cure.keep_float32
    assert passes(cure.keep_float32)
    assert not [name for name in cure.keep_float32 if passes({*cure.keep_float32} - {name})]


def run_tflite(path, x):
    from ai_edge_litert.interpreter import Interpreter

    runtime = Interpreter(str(path))
    runtime.allocate_tensors()
    runtime.set_tensor(runtime.get_input_details()[0]["index"], x)
    runtime.invoke()
    return runtime.get_tensor(runtime.get_output_details()[0]["index"])
