"""Copied as `sitecustomize` into a scratch folder, so that a Python that starts becomes `takeover.py`."""

import json
import os
import sys

if __name__ == "sitecustomize":
    folder = os.path.dirname(__file__)
    with open(os.path.join(folder, "task.json"), "rb") as file:
        python = json.load(file)["python"]
    others = [each for each in os.environ["PYTHONPATH"].split(os.pathsep) if each and each != folder]
    command = [python, "-P", "-m", "arctic_core.cli.scripts.takeover", folder, sys.executable]
    os.execve(python, command + sys.orig_argv[1:], os.environ | {"PYTHONPATH": os.pathsep.join(others)})
