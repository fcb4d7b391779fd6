"""The network of TensorFlow's classic CIFAR-10 tutorial, in TensorFlow 1 style, with both hooks.

Keras downloads CIFAR-10 (Krizhevsky, 2009) on first use. `--data digits` needs no download.
"""

import argparse

import numpy as np
import tensorflow.compat.v1 as tf

from kerasdebug.hooks import DiffHook, SummaryHook

SIDE = 24
WEIGHT_DECAY = 0.004


def load_data(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Central crops, each standardized by itself."""
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        x, y = np.kron(digits.images[..., None], np.ones((1, 3, 3, 3))), digits.target
    else:
        import keras

        (x, y), _ = keras.datasets.cifar10.load_data()
        x = x[:, 4:-4, 4:-4]
    x = x.astype("float32")
    x -= x.mean(axis=(1, 2, 3), keepdims=True)
    return x / np.maximum(x.std(axis=(1, 2, 3), keepdims=True), 1e-3), y.reshape(-1).astype("int32")


def input_queue(x: np.ndarray, y: np.ndarray, batch_size: int) -> list[tf.Tensor]:
    """Batches that a thread keeps ready."""
    random = np.random.default_rng(0)

    def draw() -> tuple[np.ndarray, np.ndarray]:
        chosen = random.integers(len(x), size=batch_size)
        return x[chosen], y[chosen]

    dtypes, shapes = [tf.float32, tf.int32], [(batch_size, SIDE, SIDE, 3), (batch_size,)]
    queue = tf.queue.FIFOQueue(8, dtypes, shapes, name="batches")
    enqueue = queue.enqueue(tf.numpy_function(draw, [], dtypes))
    tf.train.add_queue_runner(tf.train.QueueRunner(queue, [enqueue]))
    return queue.dequeue()


def weights(shape: list[int], spread: float, bias: float) -> tuple[tf.Variable, tf.Variable]:
    normal = tf.truncated_normal_initializer(stddev=spread)
    kernel = tf.get_variable("weights", shape, initializer=normal)
    return kernel, tf.get_variable("biases", shape[-1:], initializer=tf.constant_initializer(bias))


def convolution(x: tf.Tensor, name: str, bias: float) -> tf.Tensor:
    with tf.variable_scope(name):
        kernel, biases = weights([5, 5, x.shape[-1], 64], 0.05, bias)
        return tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), biases))


def hidden_layer(x: tf.Tensor, name: str, units: int) -> tf.Tensor:
    with tf.variable_scope(name):
        kernel, biases = weights([x.shape[-1], units], 0.04, 0.1)
        decay = tf.multiply(tf.nn.l2_loss(kernel), WEIGHT_DECAY, name="weight_loss")
        tf.add_to_collection("losses", decay)
        return tf.nn.relu(tf.nn.xw_plus_b(x, kernel, biases))


def build_train_op(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Operation, tf.Tensor]:
    """The update, and the loss that it minimizes."""
    x = tf.nn.max_pool2d(convolution(images, "conv1", 0.0), 3, 2, "SAME", name="pool1")
    x = tf.nn.lrn(x, 4, alpha=0.001 / 9, beta=0.75, name="norm1")
    x = tf.nn.lrn(convolution(x, "conv2", 0.1), 4, alpha=0.001 / 9, beta=0.75, name="norm2")
    x = tf.nn.max_pool2d(x, 3, 2, "SAME", name="pool2")
    x = tf.reshape(x, [x.shape[0], -1], name="flatten")
    x = hidden_layer(hidden_layer(x, "local3", 384), "local4", 192)
    with tf.variable_scope("softmax_linear"):
        logits = tf.nn.xw_plus_b(x, *weights([192, 10], 1 / 192, 0.0))
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits, name="each")
    tf.add_to_collection("losses", tf.reduce_mean(each, name="cross_entropy"))
    loss = tf.add_n(tf.get_collection("losses"), name="total_loss")
    step = tf.train.get_or_create_global_step()
    rate = tf.train.exponential_decay(0.1, step, 136_500, 0.1, staircase=True)
    return tf.train.GradientDescentOptimizer(rate).minimize(loss, step), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=["cifar10", "digits"], default="cifar10")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--every-steps", type=int, help="the default is 100")
    parser.add_argument("--target", default="xla")
    parser.add_argument("--log-dir", default="logs")
    args = parser.parse_args()

    with tf.Graph().as_default():
        tf.set_random_seed(0)
        train_op, loss = build_train_op(*input_queue(*load_data(args.data), args.batch_size))
        hooks = [
            tf.train.StopAtStepHook(last_step=args.steps),
            SummaryHook(args.log_dir, every_steps=args.every_steps),
            DiffHook(args.log_dir, target=args.target),
        ]
        with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            while not session.should_stop():
                _, value = session.run([train_op, loss])
        print(f"final loss: {value:.3f}")


if __name__ == "__main__":
    main()
