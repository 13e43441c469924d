"""`python -m arctic_plugins.verl.sft [-m MODULE | SCRIPT.py] KEY=VALUE...`, also under torchrun."""

import os
import sys

from arctic_core import Launch
from arctic_plugins.verl.sft import launcher

# The backend's workers would take these for their own.
TORCHRUN_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_USE_AGENT_STORE",
)


def main() -> None:
    given = {name: os.environ.pop(name) for name in TORCHRUN_VARIABLES if name in os.environ}
    # A cluster's scheduler may set the same variables, to count its nodes.
    num_processes = int(given["WORLD_SIZE"]) if "TORCHELASTIC_USE_AGENT_STORE" in given else None
    if num_processes and given["RANK"] != "0":
        return
    from arctic_plugins.verl.sft import host

    host.run(launcher.program(Launch(launcher.HOST, True, sys.argv[1:], num_processes)))


if __name__ == "__main__":
    main()
