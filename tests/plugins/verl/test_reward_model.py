"""A reward model's scores against plain transformers', on the text that verl would post to its server."""

import asyncio

import numpy as np
import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForSequenceClassification
from verl.experimental.reward_loop import RewardLoopWorker
from verl.protocol import DataProto

from arctic_core import ConfigError, InputError
from arctic_plugins.verl import frozen_models
from arctic_plugins.verl.reward_model import RewardModel
from arctic_plugins.verl.settings import client_config
from tests.plugins.verl.test_distillation import changed
from tests.support.tiny_models import EOS, SECOND_EOS, tiny_tokenizer

QUESTIONS, REPLIES = ["what is 1+1?", "what is 1+1?", "say ab"], [[32, EOS], [5, 6, 7, 8], [4, 5, EOS]]


def save_classifier(source, folder, num_labels=1):
    """With a template of its own, and a BOS that both the template and the tokenizer add, as Llama's is."""
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(source, num_labels=num_labels)
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<end>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<end> $A", special_tokens=[("<end>", SECOND_EOS)]
    )
    tokenizer.chat_template = (
        "<end>{% for each in messages %}{{ each.role }} {{ each.content }}<eos>{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


@pytest.fixture(scope="module")
def judge(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    return folder, *save_classifier(tiny_model("qwen3"), folder)


@pytest.fixture(scope="module")
def config(verl_config, judge):
    settings = ["enable=true", f"model_path={judge[0]}", "rollout.name=vllm"]
    own = [f"reward.reward_model.{each}" for each in settings]
    return verl_config(*own, "reward.custom_reward_function.path=null")


@pytest.fixture
def batch():
    """As verl's trainer pads it."""
    responses = torch.tensor([reply + [EOS] * (4 - len(reply)) for reply in REPLIES])
    mask = torch.tensor([[1] * (2 + len(reply)) + [0] * (4 - len(reply)) for reply in REPLIES])
    chats = np.empty(len(QUESTIONS), object)
    chats[:] = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tensors = {"prompts": torch.full((len(REPLIES), 2), 9), "responses": responses, "attention_mask": mask}
    return DataProto.from_dict(tensors, {"raw_prompt": chats})


@pytest.fixture
def event_loop_of_a_worker():
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    yield loop
    asyncio.set_event_loop(None)
    loop.close()


def test_scores_are_those_of_verls_reward_loop_on_plain_transformers(
    config, judge, batch, make_client, event_loop_of_a_worker
):
    _, model, tokenizer = judge

    class PlainServer(RewardLoopWorker):
        async def _post_request(self, payload, endpoint):
            assert (endpoint, payload["use_activation"]) == ("classify", False)
            token_ids = tokenizer(payload["input"])["input_ids"]
            assert token_ids.count(SECOND_EOS) == 1
            return {"data": [{"probs": model(torch.tensor([token_ids])).logits[0].tolist()}]}

    expected = torch.zeros(3, 4)
    scores = event_loop_of_a_worker.run_until_complete(PlainServer(config).compute_score_batch(batch))
    for row, reply, score in zip(expected, REPLIES, scores, strict=True):
        row[len(reply) - 1] = score["reward_score"]
    assert len(expected.unique()) == 4

    frozen_models.take_over(config := config.copy())
    assert (config.reward.reward_model.enable, config.reward.num_workers) == (False, 0)
    client = make_client(sampling_gpus=0, models=frozen_models.models(config))
    found = RewardModel(config, client).compute_rm_score(batch).batch["rm_scores"]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_conversation_that_is_too_long_names_the_keys(config, batch, make_client, event_loop_of_a_worker):
    config = changed(config, reward={"reward_model.rollout.max_model_len": 20})
    client = make_client(sampling_gpus=0, models=frozen_models.models(config))
    with pytest.raises(InputError, match=r"it takes 20.*rollout.max_model_len"):
        RewardModel(config, client).compute_rm_score(batch)


def test_it_gets_the_trainers_gpus_or_its_own_pool(config):
    config = changed(config, trainer={"n_gpus_per_node": 4})
    pool = {"reward_model.enable_resource_pool": True, "reward_model.nnodes": 2}
    found = [frozen_models.models(each)["reward_model"] for each in (config, changed(config, reward=pool))]
    assert [(each["gpus"], each["max_seq_len"]) for each in found] == [(4, 1024), (16, 1024)]


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"reward": {"custom_reward_function.path": "judge.py"}}, "as a generating judge is"),
        ({"reward": {"reward_model.model_path": None}}, "without reward.reward_model.model_path"),
        ({"reward": {"reward_model.enable_resource_pool": True}}, "pool without GPUs"),
        ({"reward": {"reward_model.rollout.dtype": "float16"}}, "rollout.dtype=float16"),
        ({"algorithm": {"filter_groups.enable": True}}, "with algorithm.filter_groups"),
        ({"algorithm": {"adv_estimator": "remax"}}, "a reward model with algorithm.adv_estimator=remax"),
        ({"reward_model": {"enable": True}}, "which verl no longer reads"),
    ],
)
def test_what_cannot_be_honoured_is_refused(blocks, message, config):
    with pytest.raises(ConfigError, match=message):
        client_config(changed(config, **blocks), config_only=True)


def test_only_a_classifier_with_one_label_is_taken(config, tiny_model, tmp_path):
    save_classifier(tiny_model(), tmp_path, num_labels=3)
    for path in (tiny_model(), str(tmp_path)):
        with pytest.raises(ConfigError, match="a classifier with one label"):
            client_config(changed(config, reward={"reward_model.model_path": path}))
