"""Copied as `sitecustomize` into a scratch folder, which it makes the home of Ray's dashboard alone.

Even with usage statistics off, the dashboard asks the cloud metadata addresses where it runs, unless it
finds `~/ray_bootstrap_config.yaml`. Ray has no setting for that, nor for the dashboard's environment.
"""

import os
import site
import sys

if __name__ == "sitecustomize":
    folder = os.path.dirname(__file__)
    is_dashboard = any(word.endswith("/ray/dashboard/dashboard.py") for word in sys.orig_argv)
    if is_dashboard and "ARCTIC_RAY_HOME" not in os.environ:
        moved = {"HOME": folder, "ARCTIC_RAY_HOME": folder, "PYTHONUSERBASE": site.getuserbase()}
        os.execve(sys.executable, sys.orig_argv, os.environ | moved)
    # The user may have a `sitecustomize` too, which this one hides.
    sys.path.remove(folder)
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        sys.modules[__name__] = this
        if error.name != __name__:
            raise
