"""Runs a command as far as its training program, and none of its other Python programs."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from arctic_core.cli.follow import cause_of_failure
from arctic_core.cli.scripts.interception import NOTHING_TRAINED, Outcome, Task, intercepting
from arctic_core.errors import ConfigError

# So that nothing reaches for a hub or a cluster.
OFFLINE = {"HF_HUB_OFFLINE": "1", "RAY_ADDRESS": "local"}


def started(command: Sequence[str], variables: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    if not command:
        raise ConfigError("Give a command after --, as in: -- bash run_grpo.sh remote_backend.backend=cortex")
    try:
        return subprocess.Popen(command, env=variables, **options)
    except OSError as error:
        hint = " For a script, put bash or python before it." * Path(command[0]).is_file()
        raise ConfigError(f"Cannot start {command[0]!r}: {error.strerror}.{hint}") from error


def rehearse(command: Sequence[str], task: Task) -> Outcome:
    with intercepting(task) as interception, tempfile.NamedTemporaryFile() as log:
        variables = interception.environment(os.environ | (OFFLINE if task.action == "check_config" else {}))
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with started(command, variables, start_new_session=True, **streams) as process:
            try:
                status = process.wait()
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        if not (outcomes := interception.outcomes()):
            failure = f"The command failed with status {status} before it trained."
            raise ConfigError(f"{failure if status else NOTHING_TRAINED}\n{cause_of_failure(Path(log.name))}")
    if outcomes[0].refusal:
        raise ConfigError(outcomes[0].refusal)
    return outcomes[0]
