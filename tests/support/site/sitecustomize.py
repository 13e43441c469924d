"""Keeps each Ray that a test starts out of the process scan behind `ray.init(address="auto")`.

The scan splits a raylet's arguments at spaces, and takes the words that begin with `--gcs-address`. The
raylet also reads that flag with an underscore, and splits its workers' and agents' commands at tabs too.

The tests put this folder on `PYTHONPATH`, so every Python that they start runs this file.
"""

import functools
import os
import re
import subprocess

FOLDER = os.path.dirname(__file__)
_start = subprocess.Popen.__init__


@functools.wraps(_start)
def _start_unlisted(self, args, *others, **options):
    if isinstance(args, list) and args and str(args[0]).endswith("/raylet"):
        args = [re.sub("^--gcs-address=", "--gcs_address=", each) for each in args]
        args = [each.replace(" --gcs-address=", "\t--gcs-address=") for each in args]
    # A test may give its child a path of its own.
    if (path := (options.get("env") or {}).get("PYTHONPATH")) and FOLDER not in str(path).split(os.pathsep):
        options["env"] = {**options["env"], "PYTHONPATH": f"{path}{os.pathsep}{FOLDER}"}
    _start(self, args, *others, **options)


subprocess.Popen.__init__ = _start_unlisted
