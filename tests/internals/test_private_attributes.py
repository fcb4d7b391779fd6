"""Each private attribute in kerasdebug/internals still exists, and means what we take it to."""

import inspect
import threading

import keras
import numpy as np
import pytest
from keras import layers, ops

from kerasdebug.internals import keras as private
from kerasdebug.internals import python
from kerasdebug.internals.litert import quantizer
from tests.support import run_python

pytestmark = pytest.mark.every_backend
X = np.ones((2, 3), "float32")


def only_on(backend):
    return pytest.mark.skipif(keras.backend.backend() != backend, reason=f"needs {backend}")


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.inner = layers.Dense(3)
        self.gain = self.add_weight(shape=(), initializer="ones", autocast=False)
        self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=None):
        self.handed_down = str(private.call_context(self.inner))
        self.add_loss(ops.sum(x))
        return self.inner(x) * self.gain


def compiled(outputs=1):
    x = keras.Input((3,), name="pixels")
    heads = [layers.Dense(3)(x) for _ in range(outputs)]
    model = keras.Model(x, heads if outputs > 1 else heads[0])
    model.compile("sgd", ["mse"] * outputs if outputs > 1 else "mse")
    return model


def test_a_layer_knows_its_sublayers_its_own_weights_and_what_is_handed_down():
    block = Block()
    block(X, training=True)
    assert private.all_layers(block) == [block, block.inner]
    assert [*map(id, private.own_variables(block))] == [id(block.gain), id(block.count)]
    assert block.handed_down == "{'training': True}"
    assert len(vars(block)[private.LAYER_LOSSES]) == 1
    assert private.autocasts(block.inner.kernel)
    assert not private.autocasts(block.gain)


def test_a_frozen_layer_still_knows_its_sublayers_and_which_weights_it_made_trainable():
    block = Block()
    block.trainable = False
    assert private.sublayers(block) == [block.inner]
    assert [*map(id, private.created_as_trainable(block))] == [id(block.gain)]


@pytest.mark.parametrize("hook", ["on_train_begin", "on_train_batch_begin"])
def test_a_callback_finds_its_list_and_whether_fit_is_still_running(hook):
    seen, thread = [], threading.get_ident()

    def look(*args, **kwargs):
        callbacks, fit = private.running_callback_list(hook)
        seen.append((callbacks.callbacks, fit, python.is_running(fit, thread)))

    callback = keras.callbacks.LambdaCallback(**{hook: look})
    compiled().fit(X, X, verbose=0, callbacks=[callback])
    [(callbacks, fit, was_running)] = seen
    assert callback in callbacks
    assert (fit.f_code.co_name, was_running, python.is_running(fit, thread)) == ("fit", True, False)
    assert private.running_callback_list(hook) is None


def test_a_thread_pool_still_works_in_our_exit_function():
    script = """
        from kerasdebug.internals.python import before_thread_pools_stop

        def use_a_pool():
            from concurrent.futures import ThreadPoolExecutor

            print(ThreadPoolExecutor().submit(abs, -7).result())

        before_thread_pools_stop(use_a_pool)
        import concurrent.futures.thread
    """
    assert run_python(script).stdout == "7\n"


def test_policies_and_dtypes_are_read_from_the_named_attributes():
    layer, entry = layers.Dense(2), layers.InputLayer((3,))
    vars(layer)[private.LAYER_POLICY] = keras.DTypePolicy("mixed_float16")
    assert layer.compute_dtype == "float16"
    for owner in (keras.Variable(X), entry, entry.output):
        vars(owner)[private.DTYPE] = "float16"
        assert owner.dtype == "float16"


def test_a_variable_can_be_read_and_written_past_a_stateless_scope():
    variable = keras.Variable(X)
    with keras.StatelessScope([(variable, 5 * X)]):
        private.assign_outside_scopes(variable, ops.convert_to_tensor(2 * X))
        stored = private.stored_value(variable)
    assert stored is vars(variable)[private.VARIABLE_VALUE]
    assert ops.convert_to_numpy(stored).max() == variable.numpy().max() == 2


def test_masks_are_read_and_set_where_keras_keeps_them():
    embedded = layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    assert ops.convert_to_numpy(private.get_mask(embedded)).tolist() == [[True, False]]
    steps = ops.convert_to_tensor([[[1.0], [9.0]]])
    private.set_mask(steps, private.get_mask(embedded))
    assert float(layers.GlobalAveragePooling1D()(steps)[0, 0]) == 1


def test_a_compiled_model_gives_its_inputs_loss_and_optimized_weights():
    model, two_heads = compiled(), compiled(outputs=2)
    assert private.layer_that_made(model.inputs[0]) is model.layers[0]
    assert float(private.training_loss(model, X, X, 3 * X, None)) == 4
    private.training_loss(two_heads, X, [X, X], [X, X], None)
    assert private.tracks_each_output_loss(two_heads)
    assert not private.tracks_each_output_loss(model)
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    for optimizer in (model.optimizer, scaled):
        optimizer.build(model.weights)
        assert [*map(id, private.optimized_variables(optimizer))] == [*map(id, model.weights)]


def test_a_compiled_loss_can_be_made_again_with_one_of_its_terms():
    model = compiled(outputs=2)
    model.compile("sgd", ["mse", "mae"], [1.0, 10.0])
    kind, arguments, names = private.compiled_loss_arguments(model)
    assert kind is type(vars(model)[private.COMPILED_LOSS])
    loss = kind(*arguments, output_names=names)
    private.keep_one_term(loss, 1)
    assert float(loss([X, X], [ops.convert_to_tensor(3 * X)] * 2)) == 20
    assert [name for name, _ in private.loss_terms_of(loss)] == [model.output_names[1]]
    vars(model)[private.LOSSES_OVERRIDE] = [7.0]
    assert model.losses == [7.0]


def test_serializing_asks_the_registry_for_a_custom_objects_name(monkeypatch):
    monkeypatch.setattr(private.object_registry(), "get_registered_name", lambda value: "asked")
    custom = type("Custom", (layers.Layer,), {})
    assert keras.saving.serialize_keras_object(custom())["registered_name"] == "asked"


def test_compiled_metrics_can_be_made_again():
    model = compiled()
    assert private.compiled_metrics_arguments(model) is None
    model.compile("sgd", "mse", metrics=["mae"], weighted_metrics=["mse"])
    kind, arguments, names = private.compiled_metrics_arguments(model)
    metrics = kind(*arguments, output_names=names)
    metrics.update_state(X, 3 * X)
    assert {key: float(x) for key, x in metrics.result().items()} == {"mae": 2, "mse": 4}
    assert set(vars(metrics)) >= private.METRIC_BOOKKEEPING


def test_an_optimizer_knows_its_weights_and_which_of_them_never_decay():
    spared, decayed = weights = keras.Variable(X), keras.Variable(X)
    private.set_path(spared, "block/gain")
    optimizer = keras.optimizers.SGD(1.0, weight_decay=0.5)
    private.exclude_variables(optimizer, [spared])
    optimizer.apply([ops.zeros_like(X)] * 2, list(weights))
    assert (spared.path, spared.numpy().max(), decayed.numpy().max()) == ("block/gain", 1, 0.5)
    assert vars(optimizer)[private.OPTIMIZER_STEP_COUNT].numpy() == 1
    assert [private.is_excluded_by_variable(optimizer, x) for x in weights] == [True, False]
    assert [*map(id, private.own_optimized_variables(optimizer))] == [*map(id, weights)]


def test_a_variable_made_in_a_stateless_scope_gets_its_value_at_once_or_never():
    with keras.StatelessScope() as scope:
        assert private.current_stateless_scope() is scope
        with private.outside_stateless_scope():
            at_once = keras.Variable(X)
        never = keras.Variable("zeros", (2,))
        private.forget_uninitialized([never])
    assert private.stored_value(at_once) is not None
    assert private.stored_value(never) is None


@only_on("tensorflow")
def test_a_cross_entropy_takes_the_logits_that_are_attached():
    probabilities = ops.convert_to_tensor([[1.0, 0.0]])
    private.attach_logits(probabilities, ops.convert_to_tensor([[50.0, 0.0]]))
    assert float(keras.losses.categorical_crossentropy([[0.0, 1.0]], probabilities)[0]) == 50


@only_on("jax")
def test_fit_on_jax_keeps_its_state_where_we_write_it():
    model = compiled()

    # Keras would call a LambdaCallback from another thread, while fit goes on.
    class ZeroesTheWeights(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            parts = (model.weights, [], model.optimizer.variables, model.metrics_variables)
            private.set_jax_state(model, [[np.zeros(v.shape, v.dtype) for v in x] for x in parts])

    model.fit(X, X, verbose=0, callbacks=[ZeroesTheWeights()])
    assert not model.get_weights()[0].any()


@only_on("tensorflow")
def test_a_model_remembers_its_strategy():
    import tensorflow as tf

    with tf.distribute.OneDeviceStrategy("cpu").scope():
        assert private.has_strategy(compiled())
    assert not private.has_strategy(compiled())


@only_on("tensorflow")
def test_a_strategys_scope_can_be_left_for_a_while():
    import tensorflow as tf

    from kerasdebug.internals.tensorflow import outside_strategy_scope

    with tf.distribute.MirroredStrategy(["cpu:0"]).scope():
        with outside_strategy_scope():
            assert not tf.distribute.has_strategy()
            assert not isinstance(tf.Variable(1.0), tf.distribute.DistributedValues)
        assert isinstance(tf.Variable(1.0), tf.distribute.DistributedValues)


@only_on("tensorflow")
def test_the_workers_shared_store_is_there_but_needs_a_cluster():
    """tests/distributed uses it in a real cluster."""
    import tensorflow as tf

    from kerasdebug.internals.tensorflow import set_shared_key, wait_for_shared_key

    for use, argument in ((set_shared_key, "value"), (wait_for_shared_key, 0.1)):
        with pytest.raises(tf.errors.OpError, match=r"(?i)coordination"):
            use("key", argument)


@only_on("tensorflow")
def test_a_hook_can_tell_a_workers_session_from_the_chiefs():
    import tensorflow as tf

    from kerasdebug.internals.tensorflow import is_worker_session

    train, seen = tf.compat.v1.train, []

    class Hook(train.SessionRunHook):
        def begin(self):
            seen.append(is_worker_session())

    for creator in (train.ChiefSessionCreator, train.WorkerSessionCreator):
        with tf.Graph().as_default():
            train.MonitoredSession(creator(), hooks=[Hook()]).close()
    assert seen == [False, True]


@only_on("tensorflow")
def test_a_session_keeps_its_config():
    import tensorflow as tf

    from kerasdebug.internals.tensorflow import config_of_session

    config = tf.compat.v1.ConfigProto(gpu_options={"visible_device_list": "1"})
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        assert config_of_session(session) == config


@only_on("tensorflow")
def test_tensorflow_functions_and_operations_can_be_looked_into():
    import tensorflow as tf

    from kerasdebug.internals.tensorflow import after_each_op, call_unchecked, uses_autograph

    one, two, seen = tf.constant(1.0), tf.constant(2.0), []
    function = tf.function(lambda x: [x + two], autograph=False)
    assert not uses_autograph(function)
    assert uses_autograph(tf.function(lambda: None))
    assert [*map(float, call_unchecked(function.get_concrete_function(one), [one]))] == [3]
    with after_each_op(lambda op_type, *args, **kwargs: seen.append(op_type)):
        tf.exp(one)
    tf.sin(one)
    assert seen == ["Exp"]


@only_on("tensorflow")
def test_litert_lists_its_operators():
    import tensorflow as tf

    from kerasdebug.internals.litert import operators_of

    library = pytest.importorskip("ai_edge_litert.interpreter")
    concrete = tf.function(lambda x: tf.exp(x)).get_concrete_function(X)
    content = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module()).convert()
    (operator,) = operators_of(library.Interpreter(model_content=content))
    assert operator["op_name"] == "EXP"
    assert len(operator["inputs"]) == len(operator["outputs"]) == 1


@only_on("torch")
def test_torch_counts_writes_in_place():
    from kerasdebug.internals.torch import times_written

    tensor = ops.ones(2)
    before = times_written(tensor)
    assert times_written(tensor.add_(1)) > before


def test_the_arrays_of_a_fit_are_found_as_it_begins():
    seen, y = [], np.arange(10, dtype="float32")[:, None]
    look = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: seen.append(private.arrays_given_to_fit())
    )
    compiled().fit(
        np.ones((10, 3)), y * [1, 1, 1], validation_split=0.2, verbose=0, callbacks=[look]
    )
    compiled().fit(X, X, verbose=0, callbacks=[look])
    assert [part[:, 0].tolist() for part in seen[0]] == [[1] * 8, [*range(8)], [1, 1], [8, 9]]
    assert seen[1][2:] == (None, None)


def test_a_wrapped_metric_keeps_its_function():
    metric = keras.metrics.MeanMetricWrapper(keras.losses.huber)
    assert vars(metric)[private.METRIC_FUNCTION] is keras.losses.huber


def test_the_converters_quantizer_takes_a_list_of_operators_to_leave_out():
    assert "denylisted_nodes" in inspect.signature(getattr(*quantizer())).parameters
