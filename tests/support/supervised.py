"""What the tests of both frameworks' SFT share."""

import json
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from arctic_core.run_events import EVENTS, METRICS, RUN_FOLDER_VARIABLE
from arctic_plugins.adapter.dotted_keys import flatten
from arctic_plugins.adapter.policy import Policy
from tests.support import reference


def conversations(count):
    """Of uneven lengths, and every third with two turns, so that a wrong normalization or mask shows."""
    return [
        [
            {"role": "user", "content": f"say {n}"},
            {"role": "assistant", "content": f"{n} " + "so " * (n % 5)},
            *[{"role": "user", "content": "why?"}, {"role": "assistant", "content": "no idea"}]
            * (n % 3 == 0),
        ]
        for n in range(count)
    ]


def backend_keys(request, backend):
    if backend == "inprocess":
        return []
    request.getfixturevalue("quick_polls")
    settings = request.getfixturevalue(f"{backend}_server").settings()
    return [f"{key}={value}" for key, value in flatten(settings, "remote_backend.")]


@contextmanager
def watching(folder):
    """Gives each step's rate and the trainer's state after it, and then what `arctic-rl run` was told."""
    folder.mkdir(exist_ok=True)
    for name in (EVENTS, METRICS):
        (folder / name).write_text("")
    seen, step = SimpleNamespace(rates=[], states=[]), Policy.step

    def recorded(policy, learning_rate):
        result = step(policy, learning_rate)
        seen.rates.append(learning_rate)
        seen.states.append(reference.saved_state(policy.client))
        return result

    with patch.object(Policy, "step", recorded), patch.dict("os.environ", {RUN_FOLDER_VARIABLE: str(folder)}):
        yield seen
    seen.steps, seen.events = (
        [*map(json.loads, (folder / name).read_text().splitlines())] for name in (METRICS, EVENTS)
    )


def gradient_in(state):
    """Needs beta1 = 0 and no clipping."""
    return {name.removesuffix("/exp_avg"): own for name, own in state.items() if name.endswith("/exp_avg")}
