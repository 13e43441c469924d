"""Other programs on the machine do not find the tests' Ray clusters."""

import json
import subprocess
import sys

import pytest
import ray

pytestmark = pytest.mark.newest

# The two sources of `ray.init()` and `ray.init(address="auto")`. Nothing connects to what they name.
SEARCH = """
import json
from ray._private import services
print(json.dumps([services.find_bootstrap_address(None), *services.find_gcs_addresses()]))
"""
OWNER = """
import sys, ray
ray.init(include_dashboard=False, num_cpus=0, object_store_memory=100 << 20)
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


def found_with(variables):
    return json.loads(subprocess.check_output([sys.executable, "-c", SEARCH], env=variables))


def test_a_process_with_a_clean_environment_finds_neither_our_cluster_nor_that_of_a_child():
    two_nodes = ray.get_runtime_context().gcs_address
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], **pipes) as owner:
        of_child = owner.stdout.readline().strip()
        assert of_child.startswith("127.0.0.1:")
        assert of_child != two_nodes
        assert not {two_nodes, of_child} & set(found_with({}))
    assert two_nodes in found_with(None), "the search itself must work"
