"""Defines the argparse action for options that may be given only once."""

import argparse


class StoreOnce(argparse.Action):
    """Rejects a second, different value. By default, argparse would silently keep the last.

    It remembers the first value, so its parser can be used only once.
    """

    _first: object = None

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if self._first not in (None, values):
            parser.error(f"{option_string} is given twice, and takes only one value")
        self._first = values
        setattr(namespace, self.dest, values)
