"""A mistake planted in a port is named with its layer and its cause, and nothing else is."""

import re

import pytest
import torch

import kerasdebug as kd
from benchmarks.porting_others import CASES, CORRECT
from tests.pytorch.ports import convnet, encoder, tagger
from tests.support import names, row

everywhere = pytest.mark.every_backend
# Older torch shows nothing of what happens inside its attention.
SEES_PROJECTIONS = hasattr(torch.overrides, "redispatch_function")
PROJECTIONS = ["attention/query", "attention/key", "attention/value"]
needs_projections = pytest.mark.skipif(not SEES_PROJECTIONS, reason="needs a newer torch")


def case(port, mistake, layers, cause, marks=()):
    return pytest.param(port, mistake, layers.split(), cause, id=mistake, marks=marks)


PLANTED = [
    case(convnet, "same", "stem", r"0 before and 1 after.*'valid' behind ZeroPadding2D\(1\)"),
    case(convnet, "valid", "stem", r"gives shape .*behind ZeroPadding2D\(1\)"),
    case(convnet, "one-sided", "pad1", r"as ZeroPadding2D\(1\), it makes stem agree"),
    case(convnet, "shifted", "pad2", r"as ZeroPadding2D\(1\), it makes pool agree"),
    case(convnet, "pool", "pool", "0 before and 1 after"),
    case(convnet, "extra relu", "extra", "when it is left out"),
    case(convnet, "skip", "add", "when it is fed the output of pool"),
    case(convnet, "no tanh", "head", "leaves out the module's tanh before it"),
    case(convnet, "slope", "leaky", "with negative_slope=0.01"),
    case(convnet, "activation", "hidden", "^its output .* with activation='tanh'"),
    case(convnet, "softmax", "head", "with activation='linear'"),
    case(convnet, "norm1", "norm1", "moving_mean and moving_variance are not loaded"),
    case(convnet, "flatten", "hidden", "ordered for channels-first flattening", everywhere),
    case(convnet, "spatial", "conv", "transposed in axes 0 and 1"),
    case(convnet, "flipped", "conv", "kernel is flipped"),
    case(convnet, "reshaped", "conv", r"reshaped where .* conv.weight.permute\(2, 3, 1, 0\)"),
    case(encoder, "causal", "attention", "with use_causal_mask=True"),
    case(encoder, "gelu", "up", "with activation='gelu'"),
    case(encoder, "positions", "positions", "not loaded .* table = positions.weight"),
    case(encoder, "swapped", "attention", "query and key do each other's work", needs_projections),
    case(encoder, "query", "attention/query", r"transposed.*in_proj_weight.chunk\(3, 0\)\[0\].T"),
    case(tagger, "one bias", "both1/backward_lstm", "bias_ih_l1_reverse . lstm.bias_hh_l1_reverse"),
    case(tagger, "gates", "gru", "another order of gates"),
    case(tagger, "reset", "gru", "with reset_after=True"),
]


@pytest.mark.parametrize(
    ("port", "padding_and_flattening"),
    [
        pytest.param(convnet, ["pad1", "pad2", "flatten"], marks=everywhere),
        (encoder, [] if SEES_PROJECTIONS else PROJECTIONS),
        (tagger, []),
    ],
)
def test_a_correct_port_agrees_in_every_layer_that_torch_has_a_tensor_for(
    port, padding_and_flattening
):
    report = kd.compare(*port())
    report.assert_ok()
    assert names(report.unchecked) == padding_and_flattening
    assert all("is judged with" in each.cause for each in report.unchecked)


@pytest.mark.parametrize(("port", "mistake", "layers", "cause"), PLANTED)
def test_a_mistake_is_named_alone_with_its_cause(port, mistake, layers, cause):
    report = kd.compare(*port(mistake))
    assert names(report.faults) == layers
    assert re.search(cause, report.culprit.cause)


@everywhere
def test_several_mistakes_each_get_their_own_cause():
    report = kd.compare(*convnet("same", "epsilon", "transposed"))
    assert names(report.faults) == ["stem", "norm1", "norm2", "head"]
    assert "behind ZeroPadding2D(1)" in row(report, "stem").cause
    assert "epsilon is 0.001" in row(report, "norm1").cause
    assert "the module's norm2 with epsilon=1e-05" in row(report, "norm2").cause
    assert "kernel is transposed" in row(report, "head").cause


def test_a_port_with_no_weights_loaded_has_each_such_layer_named():
    holders = ["stem", "norm1", "conv", "norm2", "hidden", "head"]
    report = kd.compare(*convnet(*holders))
    assert names(report.faults) == holders
    assert all("not loaded from the module" in fault.cause for fault in report.faults)


@pytest.mark.parametrize(
    ("mistake", "name"), [("reshaped", "conv"), ("flatten", "hidden"), ("transposed", "head")]
)
def test_the_code_in_a_cause_clears_the_fault(mistake, name):
    model, x, module = convnet(mistake)
    code = kd.compare(model, x, module).culprit.cause.split("kernel = ")[1].removesuffix(".")
    kernel = eval(code, dict(module.named_children()))
    model.get_layer(name).kernel.assign(kernel.detach().numpy())
    kd.compare(model, x, module).assert_ok()


@pytest.mark.parametrize(
    ("correct", "wrong"), list(zip(CORRECT, CASES, strict=True)), ids=[x.mistake for x in CASES]
)
def test_other_kinds_of_port_agree_until_their_mistake_is_planted(correct, wrong):
    kd.compare(*correct()).assert_ok()
    report = kd.compare(*wrong.build())
    assert names(report.faults) == list(wrong.layers)
    assert re.search(wrong.cause, report.culprit.cause)
