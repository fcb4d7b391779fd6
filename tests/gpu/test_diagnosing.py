"""What is tried on a model works on an accelerator too, and changes nothing there."""

import keras
from keras import layers

import kerasdebug as kd
from tests.diagnosing.support import CLASSES, SPARSE, X, kinds, mismatch_of, network
from tests.gpu.support import NEEDS_GPU, needs_stand_in
from tests.training.fitting import outcome

pytestmark = NEEDS_GPU


def test_a_mismatch_is_found():
    assert "expects probabilities" in mismatch_of(network(3, None, SPARSE), X, CLASSES).evidence


@needs_stand_in
def test_a_trial_leaves_training_bit_identical(tmp_path):
    def twice(callbacks):
        keras.utils.set_random_seed(0)
        optimizer = keras.optimizers.Adam(1e-5)
        model = network(3, "softmax", SPARSE, layers.Dropout(0.1), optimizer=optimizer)
        model.fit(X, CLASSES, epochs=2, verbose=0, callbacks=callbacks)
        return outcome(model, model.fit(X, CLASSES, verbose=0))

    assert twice([kd.SummaryCallback(tmp_path)]) == twice([])
    assert kinds(kd.findings(tmp_path)) == ["not_learning"]
