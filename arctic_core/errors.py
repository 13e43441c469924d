"""Every error that the library raises. Each also derives from the builtin that callers would catch."""

import difflib
from collections.abc import Iterable


class ArcticError(Exception):
    """The root of all errors."""


class ConfigError(ArcticError, ValueError):
    """A setting is unknown, out of range or cannot be honoured."""


class InputError(ArcticError, ValueError):
    """An argument was refused before anything changed."""


class ModelError(ArcticError, ValueError):
    """The model cannot be found, loaded or run."""


class CheckpointError(ArcticError, OSError):
    """A checkpoint or export cannot be written or read."""


class StateError(ArcticError, RuntimeError):
    """The op makes no sense now: its job is missing, the client is closed, or there is no gradient."""


class BackendError(ArcticError, RuntimeError):
    """The backend failed, or cannot be reached."""


class LossError(ArcticError, RuntimeError):
    """The caller's loss function failed."""


class DeadlineError(ArcticError, TimeoutError):
    """An op outlived its deadline. It may still take effect."""


class OutcomeUnknownError(BackendError):
    """The reply to a step was lost, and nothing shows whether the step was taken."""


class OtherWorkerError(BackendError):
    """A worker stopped because another of its role failed. The caller gets that other's error."""


class WorkerDiedError(BackendError):
    """`args[1]` names the job, whose other workers are then of no use."""

    def __str__(self) -> str:
        return str(self.args[0])


class UnsupportedError(ArcticError, NotImplementedError):
    """This backend cannot do that exactly."""


class WireError(ArcticError, ValueError):
    """A frame is malformed or damaged, or a value cannot be put in one."""


class PluginError(ArcticError, RuntimeError):
    """A plugin cannot be loaded or breaks its contract."""


def portable(error: Exception) -> ArcticError:
    """The error in a form that a process without the job's libraries can unpickle."""
    if isinstance(error, ArcticError):
        return error
    return BackendError(f"The job failed: {type(error).__name__}: {error}")


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for a name that is not among `known`."""
    choices = sorted(known)
    # Near enough for a slip of the hand; a looser match is another word, as "ppo" is to "dpo".
    close = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.8)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."
