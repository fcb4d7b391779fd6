"""What a module may take, do and return, what is refused, and that it is left as it was."""

import collections
import dataclasses
import random

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from torch import nn

import kerasdebug as kd
from tests.pytorch.ports import Code, ConvNet, convnet, load, sequential, trained, weights_of
from tests.support import chain, names, normal, row


def logits(m, x):
    return m.head(m.hidden(x).tanh())


def mlp(forward=logits, activation="tanh"):
    """A port of `logits`, a batch, and a module that runs `forward`."""
    module = trained(Code(forward, hidden=nn.Linear(4, 6), head=nn.Linear(6, 3)))
    stack = [layers.Dense(6, activation, name="hidden"), layers.Dense(3, name="head")]
    model = keras.Sequential([keras.Input((4,)), *stack], name="port")
    return load(model, hidden=module.hidden, head=module.head), normal(5, 4), module


@dataclasses.dataclass
class Result:
    features: torch.Tensor
    logits: torch.Tensor
    loss: torch.Tensor | None = None


@pytest.mark.parametrize(
    ("pack", "other"),
    [
        (lambda features, y: (features, y), "output[0]"),
        (lambda features, y: {"features": [features], "logits": y, "loss": None}, "features[0]"),
        (Result, "features"),
        # Hugging Face's ModelOutput is such a dict, whose cache is an object of its own.
        (lambda features, y: collections.OrderedDict(a=features, b=y, cache=object()), "a"),
    ],
    ids=["tuple", "dict", "dataclass", "ordered dict"],
)
def test_the_output_is_found_among_others_which_are_listed_as_not_compared(pack, other):
    report = kd.compare(*mlp(lambda m, x: pack(2 * logits(m, x), logits(m, x))))
    report.assert_ok(strict=True)
    assert any(f"1 output of the module: {other}." in x for x in report.not_compared)


class Pair(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.left, self.right, self.pack = nn.Linear(4, 3), nn.Linear(4, 3), pack

    def forward(self, b, a):
        return self.pack(self.left(a), self.right(b).tanh())


def pair(pack, pack_in_torch=None, input_names=(None, None)):
    module, inputs = (
        trained(Pair(pack_in_torch or pack)),
        [keras.Input((4,), name=x) for x in input_names],
    )
    left, right = layers.Dense(3, name="left"), layers.Dense(3, "tanh", name="right")
    model = keras.Model(inputs, pack(left(inputs[0]), right(inputs[1])), name="port")
    return (
        load(model, left=module.left, right=module.right),
        [normal(2, 4), normal(2, 4, seed=2)],
        module,
    )


def as_tuple(left, right):
    return left, right


def as_dict(left, right):
    return {"z": left, "a": right}


@pytest.mark.parametrize("packs", [[as_tuple], [as_dict], [as_dict, as_tuple], [as_tuple, as_dict]])
def test_two_inputs_and_two_outputs_are_paired_by_value(packs):
    model, x, module = pair(*packs)
    kd.compare(model, x, module).assert_ok(strict=True)
    model.get_layer("right").bias.assign(np.zeros(3))
    assert names(kd.compare(model, x, module).faults) == ["right"]


@pytest.mark.parametrize(
    ("pack", "places"), [(as_tuple, ("output[0]", "output[1]")), (as_dict, ("z", "a"))]
)
def test_outputs_of_one_shape_in_each_others_places_are_a_fault(pack, places):
    report = kd.compare(*pair(lambda left, right: pack(right, left), pack))
    (fault,) = report.faults
    assert fault.name == "port"
    assert any(
        f"returns as {one} what the module returns as {other};" in fault.cause
        for one, other in (places, places[::-1])
    )
    assert report.output_error > 0.5


def test_named_inputs_that_are_swapped_are_given_as_the_cause():
    report = kd.compare(*pair(as_tuple, input_names=("b", "a")))
    assert sorted(names(report.faults)) == ["left", "right"]
    left, right = row(report, "left"), row(report, "right")
    assert (
        "it is fed the input b, and it would agree with the module's left when it is fed a"
        in left.cause
    )
    assert "it is fed the input a" in right.cause


def test_a_blocks_argument_that_shows_only_behind_its_sublayers_is_named():
    class Pool(layers.Layer):
        def call(self, x, seen):
            return ops.matmul(ops.cast(seen, x.dtype), x)

    class Block(layers.Layer):
        def __init__(self, name):
            super().__init__(name=name)
            self.mix, self.pool, self.out = layers.Dense(4, "tanh"), Pool(), layers.Dense(4)

        def call(self, x, is_causal=False):
            seen = ops.ones((5, 5), "int32")
            return x + self.out(self.pool(self.mix(x), ops.tril(seen) if is_causal else seen))

    def forward(m, x):
        seen = torch.ones(5, 5, dtype=torch.int32).clone().tril()  # Each block's mask has a pair.
        for mix, out in ((m.mix0, m.out0), (m.mix1, m.out1)):
            x = x + out(seen.float() @ mix(x).tanh())
        return x

    parts = {f"{name}{at}": nn.Linear(4, 4) for name in ("mix", "out") for at in (0, 1)}
    x, blocks = normal(2, 5, 4), [Block("first"), Block("second")]
    module, model = trained(Code(forward, **parts)), chain(x, *blocks)
    for at, block in enumerate(blocks):
        block.mix.set_weights(weights_of(parts[f"mix{at}"]))
        block.out.set_weights(weights_of(parts[f"out{at}"]))
    faults = kd.compare(model, x, module).faults
    assert names(faults) == ["first", "second"]
    assert all("with is_causal=True" in fault.cause for fault in faults)


def test_channels_first_is_found_by_value_where_every_axis_has_one_size():
    stack = [layers.Conv2D(4, 1), layers.ReLU(), layers.Conv2D(4, 3, padding="same")]
    modules = nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3, padding=1)
    report = kd.compare(*sequential(normal(4, 4, 4, 4), stack, *modules))
    report.assert_ok(strict=True)
    assert "with channels first" in str(report.target)
    assert "The module's output had axis 1 moved to -1 to be compared." in report.not_compared


def test_a_module_that_writes_to_its_input_leaves_the_batch_alone():
    def forward(m, x):
        hidden = m.hidden(x).tanh_()
        x.zero_()
        return m.head(hidden)

    model, x, module = mlp(forward)
    before = x.copy()
    kd.compare(model, x, module).assert_ok(strict=True)
    np.testing.assert_array_equal(x, before)


@pytest.mark.every_backend
def test_the_gelu_in_a_models_own_code_is_named():
    class Port(keras.Model):
        def __init__(self):
            super().__init__(name="port")
            self.hidden, self.head = layers.Dense(6, name="hidden"), layers.Dense(3, name="head")

        def call(self, x):
            return self.head(ops.gelu(self.hidden(x)))

    _, x, module = mlp(lambda m, x: m.head(nn.functional.gelu(m.hidden(x))))
    x = x - 1  # The two forms differ most below zero. Around it, hardly by more than the limit.
    (model := Port())(x)
    report = kd.compare(load(model, hidden=module.hidden, head=module.head), x, module)
    assert names(report.faults) == ["port"]
    assert "with approximate=False" in report.culprit.cause


@pytest.mark.parametrize(
    ("forward", "layer", "cause"),
    [
        (lambda m, x: logits(m, x).argmax(-1), "head", "the module goes on with argmax"),
        (lambda m, x: logits(m, x).T, "head", "gives shape (3, 5)"),
        (lambda m, x: logits(m, x) * np.nan, "head", "NaN or Inf differ in 15 places"),
        (lambda m, x: logits(m, (x - 0.5) / 0.2), "hidden", "leaves out the module's sub"),
        (
            lambda m, x: m.head(nn.functional.dropout(m.hidden(x).tanh())),
            "head",
            "dropout (which is random even in eval mode)",
        ),
    ],
    ids=["argmax", "transposed", "nan", "normalized", "dropout"],
)
def test_a_step_that_only_the_module_takes_is_a_fault(forward, layer, cause):
    report = kd.compare(*mlp(forward))
    assert names(report.faults) == [layer]
    assert cause in report.culprit.cause


def test_a_constant_factor_is_measured():
    sum_up = layers.Lambda(lambda x: ops.sum(x, 1), name="pool")
    mean = Code(lambda m, x: x.mean(1))
    stack, modules = [layers.Dense(6), sum_up], (nn.Linear(4, 6), mean)
    report = kd.compare(*sequential(normal(3, 5, 4), stack, *modules))
    assert names(report.faults) == ["pool"]
    assert "it gives 5 times the values of the mean" in report.culprit.cause


def test_a_cause_that_no_trial_confirms_is_not_guessed():
    stack = [layers.Dense(6), layers.Lambda(ops.cos, name="wave"), layers.Dense(3)]
    modules = nn.Linear(4, 6), nn.Softshrink(0.25), nn.Linear(6, 3)
    report = kd.compare(*sequential(normal(5, 4), stack, *modules))
    assert names(report.faults) == ["wave"]
    assert "no usual porting mistake explains it" in report.culprit.cause
    assert "Softshrink(0.25)" in report.culprit.cause


def test_the_report_says_that_training_was_not_compared():
    report = kd.compare(*mlp(), training=True)
    assert report.not_compared == ["Training mode and gradients were not compared."]


def test_a_module_in_bfloat16_agrees_and_still_shows_a_mistake():
    model, x, module = mlp()
    report = kd.compare(model, x, module.bfloat16())
    report.assert_ok()
    assert "The module uses bfloat16, and was run in float32 on the CPU." in report.not_compared
    assert module.head.weight.dtype == torch.bfloat16
    assert names(kd.compare(mlp(activation="relu")[0], x, module).faults) == ["hidden"]


class Restless(ConvNet):
    """It changes all that it can, even in eval mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.seen, self.fails = [], False

    def forward(self, images):
        self.calls += 1
        self.seen.append(torch.rand(1).item() + random.random() + np.random.rand())
        self.last = super().forward(images)
        self.head.bias.add_(1)
        if self.fails:
            raise RuntimeError("planted")
        return self.last


def state_of(module):
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    return {
        "tensors": {name: (id(x), x.requires_grad, x.tolist()) for name, x in tensors.items()},
        "gradients": [x.grad.tolist() for x in module.parameters()],
        "attributes": [{k: repr(v) for k, v in vars(x).items()} for x in module.modules()],
        "chance": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
        "has_gradients_on": torch.is_grad_enabled(),
    }


@pytest.fixture
def in_training():
    """A port with a mistake, and a module with gradients, a hook and one part in eval mode."""
    model, x, module = convnet("epsilon", module=trained(Restless()).train())
    module.norm2.eval()
    module.stem.register_forward_hook(lambda *_: None)
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    return model, x, module


@pytest.mark.every_backend
def test_both_models_are_left_as_they_were(in_training):
    model, x, module = in_training
    outputs, before = ops.convert_to_numpy(model(x)), state_of(module)
    report = kd.compare(model, x, module)
    assert state_of(module) == before
    np.testing.assert_array_equal(ops.convert_to_numpy(model(x)), outputs)
    assert names(report.faults) == ["norm1", "norm2"]
    assert "The module is in train mode, and was run in eval mode." in report.not_compared


def test_a_module_that_raises_is_left_as_it_was(in_training):
    model, x, module = in_training
    module.fails = True
    before = state_of(module)
    with pytest.raises(kd.UsageError, match=r"doesn't run on a batch of \(2, 8, 12, 3\).*planted"):
        kd.compare(model, x, module)
    assert state_of(module) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.to("meta"), "has no values in hidden.weight"),
        (lambda m: nn.LazyLinear(3), "call it once if it is a lazy module"),
        (lambda m: torch.jit.trace(m, torch.zeros(1, 4)), "is a TorchScript module"),
        (lambda m: torch.ao.quantization.quantize_dynamic(m), "is quantized in hidden"),
        (lambda m: nn.Linear(7, 3), "doesn't run on a batch of"),
        (lambda m: Code(lambda m, x: None), "returns 0 tensors"),
        (lambda m: nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)), "is another model than"),
    ],
    ids=["meta", "lazy", "traced", "quantized", "other input", "no output", "other model"],
)
def test_a_module_that_cannot_be_compared_is_refused_with_the_reason(change, message):
    model, x, module = mlp()
    with pytest.raises(kd.UsageError, match=message):
        kd.compare(model, x, change(module))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"y": normal(5, 3)}, "in inference only"), ({"gradients": True}, "has no gradients")],
)
def test_what_needs_training_is_refused(arguments, message):
    with pytest.raises(kd.UsageError, match=message):
        kd.compare(*mlp(), **arguments)


def test_a_module_in_the_wrong_argument_is_told_where_it_goes():
    model, x, module = mlp()
    with pytest.raises(kd.UsageError, match=r"compare\(port, x, module\)"):
        kd.compare(module, x, model)
    with pytest.raises(kd.UsageError, match="Make it the target"):
        kd.compare(model, x, "eager", reference=module)
