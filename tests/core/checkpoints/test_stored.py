"""What release 0.2 (commit 948ea9e) wrote still loads, whole.

`stored` has its checkpoints of a tiny model after two steps, one of its server's data folders, and its
log-probs after a third step, which depend on the optimizer's state. The model has moved since.
"""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from arctic_core import Sample
from tests.support.servers import serving

pytestmark = pytest.mark.ends

ROWS = [Sample([3, 1, 4, 1, 5, 9, 2, 6]), Sample([2, 7, 1, 8, 2, 8])]
LORA = {"rank": 2, "alpha": 4, "target_modules": ["q_proj", "v_proj"]}


@pytest.mark.parametrize("name", ["one_worker", "two_workers", "lora", "pointer"])
def test_a_run_of_the_last_release_resumes_exactly_and_prunes_its_own(name, make_client, tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored")
    settings = {"optimizer": {"lr": 0.05}, "lora": LORA if name == "lora" else None, "keep_checkpoints": 1}
    with serving(stored / "server") if name == "pointer" else nullcontext() as server:
        settings |= server.settings() if server else {}
        with make_client(
            stored / "model", sampling_gpus=0, checkpoint_path=stored / name, **settings
        ) as client:
            assert client.load_checkpoint().result().global_step == 2
            client.fwd_bwd(ROWS, "cross_entropy")
            client.step()
            found = np.concatenate(client.fwd_no_grad(ROWS).result().logprobs)
            saved = client.save_checkpoint().result()
    np.testing.assert_allclose(found, json.loads((stored / "logprobs.json").read_text())[name], atol=1e-4)
    assert list((stored / name).iterdir()) == [Path(saved.path)]
    assert len(list(stored.glob("server/jobs/*/checkpoints/*"))) == 1
