"""The entry point. An ImportError here would stop TensorBoard itself, so it imports little."""

from tensorboard.plugins import base_plugin


class Loader(base_plugin.TBLoader):
    def load(self, context: base_plugin.TBContext) -> base_plugin.TBPlugin:
        from tensorboard_plugin_kerasdebug.plugin import Plugin

        return Plugin(context)
