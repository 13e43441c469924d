"""A trainer and a sampler that share their weights' memory behave as two that do not."""

import numpy as np
import pytest

from arctic_core.engine.trainer import Trainer
from tests.support import reference

OPS = ("train", "train", "backward", "sync", "sync", "sample", "sample", "sleep", "reload")


def history(client, seed):
    seen = []
    for index, op in enumerate(np.random.default_rng(seed).choice(OPS, 40)):
        if op in ("train", "backward"):
            client.fwd_bwd(reference.grouped_samples(index), "cross_entropy")
        if op == "train" or (op == "backward" and client.sync_weights().result()):
            seen.append(client.step().result().grad_norm)
        elif op == "sync":
            client.sync_weights().result()
        elif op == "sample":
            seen.append(client.generate([[3, 4, 5]], {"max_tokens": 3, "seed": 0}).result()[0].logprobs)
        elif op == "sleep":
            client.sleep_training().result()
        elif op == "reload":
            client.load_checkpoint(client.save_checkpoint().result().path).result()
    return seen


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_ops_gives_the_same_bits_as_with_copies(seed, make_client, tmp_path, monkeypatch):
    settings = {"optimizer": {"lr": 1e-2}}
    lending = history(make_client(**settings, checkpoint_path=tmp_path / "lent"), seed)
    monkeypatch.setattr(Trainer, "lend", lambda self, piece, dtypes: piece)
    assert history(make_client(**settings, checkpoint_path=tmp_path / "copied"), seed) == lending
