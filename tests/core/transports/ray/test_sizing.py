"""`doctor` asks the nodes of a running cluster for their memory."""

import ray

from arctic_core import ArcticRLClientConfig
from arctic_core.cli.sizing.machines import Machine, machines_at_hand


def test_each_node_answers(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    config = ArcticRLClientConfig(model_name="m", device="cpu")
    assert machines_at_hand(config) == [Machine.this(0)]
    assert machines_at_hand(config.replace(training_gpus=2)) == [Machine.this(0)] * 2
