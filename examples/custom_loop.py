"""A TensorFlow training loop of one's own, logged with SummaryWriter. Usage: [LOG_DIR]"""

import sys

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import kerasdebug as kd

digits = load_digits()
images = digits.images.astype("float32") / 16
batches = tf.data.Dataset.from_tensor_slices((images, digits.target)).repeat().batch(64).take(200)
model = keras.Sequential(
    [
        keras.Input((8, 8)),
        keras.layers.Flatten(name="pixels"),
        keras.layers.Dense(64, activation="relu", name="hidden"),
        keras.layers.Dense(10, name="logits"),
    ]
)
optimizer = keras.optimizers.Adam(0.01)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def train(x, y):
    with tf.GradientTape() as tape:
        loss = cross_entropy(y, model(x, training=True))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply(gradients, model.trainable_variables)
    return loss, gradients


with kd.SummaryWriter(sys.argv[1] if len(sys.argv) > 1 else "logs") as writer:
    for step, (x, y) in enumerate(batches):
        is_due = step % 20 == 0
        if is_due:
            writer.images("images", x, step)
            writer.activations(model, x, step)
            writer.weights(model, step)
            writer.diff(kd.compare(model, x, "mixed_bfloat16"), step)
        loss, gradients = train(x, y)
        writer.loss("total", loss, step)
        if is_due:
            writer.gradients(model, gradients, step)
