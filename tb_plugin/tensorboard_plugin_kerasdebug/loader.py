"""The entry point. An ImportError here would stop TensorBoard itself, so it imports little."""

import argparse

from tensorboard.plugins import base_plugin


class Loader(base_plugin.TBLoader):
    def fix_flags(self, flags: argparse.Namespace) -> None:
        if "://" in f"{flags.logdir}{flags.logdir_spec}":
            from kerasdebug.errors import UsageError
            from tensorboard_plugin_kerasdebug.remote import mirror_unreadable

            try:
                mirror_unreadable(flags)
            except UsageError as error:
                raise base_plugin.FlagsError(str(error)) from error

    def load(self, context: base_plugin.TBContext) -> base_plugin.TBPlugin:
        from tensorboard_plugin_kerasdebug.plugin import Plugin

        return Plugin(context)
