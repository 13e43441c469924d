"""Things that a user should know of, such as a setting without effect."""

import logging

from arctic_core.adapter_kit import report_notice

logger = logging.getLogger("arctic_plugins")


def notify(message: str) -> None:
    """In the log, and also on the screen of `arctic-rl run`, which hides the log."""
    logger.warning("%s", message, stacklevel=2)
    report_notice(message)
