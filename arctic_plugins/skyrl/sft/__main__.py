"""`python -m arctic_plugins.skyrl.sft [-m MODULE | SCRIPT.py] KEY=VALUE...`"""

import sys

from arctic_core import ConfigError, Launch, UnsupportedError
from arctic_plugins.skyrl.sft import launcher


def main() -> None:
    try:
        launch = launcher.program(Launch(launcher.HOST, True, sys.argv[1:]))
        from arctic_plugins.skyrl.sft import program

        program.run(launch)
    except (ConfigError, UnsupportedError) as error:
        sys.exit(f"arctic: {error}")


if __name__ == "__main__":
    main()
