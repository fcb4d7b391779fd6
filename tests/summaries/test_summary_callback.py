"""Which tags `SummaryCallback` writes, its images and its graph."""

import io
import threading

import keras
import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from tests import zoo
from tests.summaries.reading import Logged
from tests.support import Block, chain, normal, only_on
from tests.training.fitting import compiled

pytestmark = pytest.mark.every_backend

X, Y = normal(20, 6), normal(20, 2)


def fit(model, log_dir, x=X, y=Y, batch_size=20, **options):
    model.compile("sgd", "mse")
    callback = kd.SummaryCallback(log_dir, **options)
    model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0, callbacks=[callback])
    return Logged(log_dir / "summaries")


def nested():
    block = Block(layers.Dense(6, name="inner"), name="block")
    frozen = layers.Dense(6, name="frozen", trainable=False)
    tower = keras.Sequential([frozen, block], name="tower")
    return chain(X, tower, layers.Dense(2, use_bias=False, name="head"))


def test_the_tags_follow_the_layers_paths(tmp_path):
    logged = fit(nested(), tmp_path)
    rows = ["tower/frozen", "tower/block/inner", "tower/block", "head"]
    weights = ["tower/block/inner/kernel", "tower/block/inner/bias", "head/kernel"]
    assert logged.tags_of("histograms") == {
        *(f"{row}/activations" for row in rows),
        *weights,
        *(f"{weight}/gradients" for weight in weights),
    }
    assert logged.tags_of("scalars") == {
        *(f"{row}/sparsity" for row in rows),
        *("loss/total_raw", "loss/total_average", "learning_rate", "input/wait_fraction"),
    }
    assert not any(thread.name.startswith("kerasdebug-stat") for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("options", "histograms"),
    [
        ({"layers": "head"}, {"head/activations", "head/kernel", "head/kernel/gradients"}),
        ({"layers": "head", "activations": False, "weights": False}, {"head/kernel/gradients"}),
        (
            {"layers": "head", "gradients": False, "losses": False},
            {"head/activations", "head/kernel"},
        ),
    ],
)
def test_each_part_can_be_switched_off(options, histograms, tmp_path):
    logged = fit(nested(), tmp_path, **options)
    assert logged.tags_of("histograms") == histograms
    assert ("loss/total_raw" in logged.tags) == options.get("losses", True)


def test_the_graph_has_nesting_edges_shapes_and_devices(tmp_path):
    graph = fit(nested(), tmp_path).graph()
    assert {name: (node.op, list(node.input)) for name, node in graph.items()} == {
        "inputs/model_0": ("Input", []),
        "tower/frozen": ("Dense", ["inputs/model_0"]),
        "tower/block/inner": ("Dense", ["tower/frozen"]),
        "tower/block": ("Block", ["tower/block/inner"]),
        "head": ("Dense", ["tower/block"]),
    }
    (shape,) = graph["head"].attr["_output_shapes"].list.shape
    assert [dimension.size for dimension in shape.dim] == [20, 2]
    assert {node.device for node in graph.values()} == {"/device:CPU:0"}


def test_the_default_is_every_100_steps_and_a_second_fit_goes_on(tmp_path):
    x, y = normal(120, 6), normal(120, 2)
    model = chain(x, layers.Dense(2))
    model.compile("sgd", "mse")
    for _ in range(2):
        model.fit(x, y, batch_size=1, verbose=0, callbacks=[kd.SummaryCallback(tmp_path)])
    assert list(Logged(tmp_path / "summaries")["loss/total_raw"]) == [0, 100, 120, 200]
    fit(chain(x, layers.Dense(2)), tmp_path)
    assert sorted(folder.name for folder in tmp_path.iterdir()) == ["summaries", "summaries.2"]


PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 7, 3)).astype("uint8")
PIXELS[:, 0, 0], PIXELS[:, 0, 1] = 0, 255


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (PIXELS, PIXELS),
        (np.float32(PIXELS / 255).transpose(0, 3, 1, 2), PIXELS),
        (np.float32(PIXELS / 127.5 - 1)[..., :1], PIXELS[..., 0]),
        (np.float32(PIXELS)[:, :, :6, 0], PIXELS[:, :, :6, 0]),
    ],
    ids=["uint8", "channels first", "grey from -1 to 1", "no channels"],
)
def test_images_of_any_range_and_layout_come_out_as_their_pixels(x, expected, tmp_path):
    image = pytest.importorskip("PIL.Image")
    model = chain(x, layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(2))
    width, height, *files = fit(model, tmp_path, x, Y[:4])["images"][0]
    assert (int(height), int(width)) == expected.shape[1:3]
    assert np.array_equal(
        [np.asarray(image.open(io.BytesIO(file))) for file in files], expected[:3]
    )


@pytest.mark.parametrize(("shape", "images"), [((4, 9, 6), 3), ((4, 8, 8, 3), 0)])
def test_sequences_are_no_images_and_images_can_be_switched_off(shape, images, tmp_path):
    x = normal(*shape)
    logged = fit(chain(x, layers.Flatten(), layers.Dense(2)), tmp_path, x, Y[:4], images=images)
    assert "images" not in logged.tags


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "haed"}, "matches no layer.*head"),
        ({"loss_decay": 1}, "loss_decay=1"),
        ({"images": -1}, "images=-1"),
        ({"every_steps": 5, "every_secs": 5}, "not both"),
        ({"profile_steps": (4, 2)}, r"profile_steps=\(4, 2\) must be"),
    ],
)
def test_a_bad_argument_raises_before_the_first_step(options, message, tmp_path):
    model = nested()
    weights = model.get_weights()
    with pytest.raises(kd.UsageError, match=message):
        fit(model, tmp_path, **options)
    assert all(map(np.array_equal, model.get_weights(), weights))


def test_a_log_that_cannot_be_written_warns_once(tmp_path):
    def spoil(epoch, logs):
        if epoch == 0:
            (tmp_path / "logs").rmdir()
            (tmp_path / "logs").touch()

    model, x, y = compiled()
    callbacks = [
        kd.SummaryCallback(tmp_path / "logs", every_steps=1),
        keras.callbacks.LambdaCallback(on_epoch_begin=spoil),
    ]
    with pytest.warns(kd.KerasDebugWarning, match="could not be stored") as caught:
        history = model.fit(x, y, epochs=4, verbose=0, callbacks=callbacks)
    assert sum(w.category is kd.KerasDebugWarning for w in caught) == 1
    assert len(history.history["loss"]) == 4


@only_on("torch")
def test_a_torch_optimizer_is_never_stepped_and_that_is_said_once(tmp_path):
    import torch

    class Native(zoo.TwoPart):
        def train_step(self, data):
            self.zero_grad()
            loss = self.error(*data)
            loss.backward()
            native.step()
            return {"loss": loss.detach()}

    results = []
    for callbacks in ([], [kd.SummaryCallback(tmp_path, every_steps=1)]):
        keras.utils.set_random_seed(0)
        model = Native()
        model.compile()
        native = torch.optim.Adam(model.parameters())
        with (
            pytest.warns(kd.KerasDebugWarning, match="No gradients")
            if callbacks
            else torch.enable_grad()
        ):
            model.fit(X, Y, batch_size=10, verbose=0, callbacks=callbacks)
        results.append(model.get_weights())
    assert all(map(np.array_equal, *results))
    assert {"encoder/code/activations", "loss/total_raw"} <= Logged(tmp_path / "summaries").tags
