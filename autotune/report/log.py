"""`--verbose`: the package's log on stderr."""

import logging

from autotune.schema.wording import printable


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_stderr() -> None:
    logger, handler = logging.getLogger("autotune"), logging.StreamHandler()
    handler.setFormatter(_Printable("%(name)s: %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG)
