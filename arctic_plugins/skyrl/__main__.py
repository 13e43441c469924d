"""`python -m arctic_plugins.skyrl [-m MODULE | SCRIPT.py] KEY=VALUE...` trains on the backend."""

import sys

from arctic_core import ConfigError, Launch, UnsupportedError
from arctic_plugins.skyrl.launcher import HOST, users_program
from arctic_plugins.skyrl.version import require_skyrl


def main() -> None:
    try:
        launch = users_program(Launch(HOST, True, sys.argv[1:]))
        require_skyrl()
        from arctic_plugins.skyrl import program

        program.run(launch)
    except (ConfigError, UnsupportedError) as error:
        sys.exit(f"arctic: {error}")


if __name__ == "__main__":
    main()
