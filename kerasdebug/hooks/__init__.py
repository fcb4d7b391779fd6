"""Hooks for `tf.compat.v1.train.MonitoredTrainingSession`.

hooks = [SummaryHook("logs"), DiffHook("logs", target="xla")]
with tf.compat.v1.train.MonitoredTrainingSession(hooks=hooks) as session:
    while not session.should_stop():
        session.run(train_op)
"""

from kerasdebug.hooks.diff import DiffHook
from kerasdebug.hooks.summary import SummaryHook

__all__ = ["DiffHook", "SummaryHook"]
