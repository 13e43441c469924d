"""Published layouts and saved adapters on two workers, against one."""

import numpy as np
import peft
import pytest
import torch

from tests.core.client.test_named_models import check_critic
from tests.support import published_models as published
from tests.support import reference
from tests.support.published_models import client_scores, publish, scores, stored_tensors, train

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore::FutureWarning:ray",
    "ignore::UserWarning:peft",
)

OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-5}
ADAPTER = {
    "r": 4,
    "lora_alpha": 8,
    "target_modules": ["q_proj", "qkv"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    "modules_to_save": ["lm_head"],
    "trainable_token_indices": [4, 5],
}


@pytest.mark.ends
@pytest.mark.parametrize(
    ("family", "form", "adapter"),
    [("gpt_oss", "mxfp4", None), ("gemma3", "bf16 sharded", None), ("qwen3_5_moe", "fp8", ADAPTER)],
)
def test_two_workers_train_and_export_as_one(family, form, adapter, make_client, tmp_path):
    source = tmp_path / "source"
    values = publish(source, family, form)
    settings = {"optimizer": OPTIMIZER, "sampling_gpus": 0}
    if adapter:
        model = published.load_values(family, source, values)
        bare = scores(model)
        peft.get_peft_model(model, peft.LoraConfig(**adapter, init_lora_weights=False)).save_pretrained(
            tmp_path / "start"
        )
        settings |= {"lora": {"rank": 4, "alpha": 8, "adapter_path": tmp_path / "start"}, "log_prob_gpus": 1}
    for count in (1, 2):
        client = make_client(str(source), training_gpus=count, **settings)
        if adapter:
            np.testing.assert_allclose(client_scores(client, reference_model=True), bare, atol=1e-4)
        train(client)
        client.export_hf(tmp_path / str(count)).result()
    np.testing.assert_allclose(
        scores(published.load(family, tmp_path / "2")), client_scores(client), atol=2e-4
    )
    one, two = (stored_tensors(tmp_path / name) for name in "12")
    torch.testing.assert_close(two, one, atol=2e-5, rtol=0)
    assert two.keys() == values.keys()
    for name in two if not adapter else ():
        assert torch.equal(two[name], values[name].float()) == ("vision" in name or "projector" in name), name


def test_a_critic_on_two_workers_beside_the_policy(make_client, tmp_path):
    client = make_client(sampling_gpus=0, models={"critic": {"head": "value", "trained": True, "gpus": 2}})
    check_critic(client.model("critic"), tmp_path / "critic")
    assert reference.train(client, 1).global_step == 1
