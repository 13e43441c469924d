"""Images under SkyRL: what is sampled and trained, against plain transformers, and what is refused."""

import json

import pytest
import skyrl_gym
import torch
from skyrl.backends.skyrl_train.training_batch import TensorList, TrainingInputBatch
from skyrl.train.dataset.preprocess import convert_prompts_responses_to_batch_tensors
from skyrl_gym.envs.base_text_env import BaseTextEnv

from arctic_core import ConfigError, InputError, Processor
from arctic_plugins.adapter.images import as_tensor
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.skyrl import images
from arctic_plugins.skyrl.loss import PolicyLoss
from arctic_plugins.skyrl.overrides import parse_overrides
from arctic_plugins.tasks.pictures import data_url
from tests.plugins import pictured
from tests.plugins.skyrl.test_losses import TEMPERATURE, naive_columns, skyrl_backward
from tests.support import reference
from tests.support.tiny_vlms import SPECIAL, TOKENS, picture

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")

ON = f"{images.SWITCH}=true"


def message(*seeds):
    parts = [{"type": "image_url", "image_url": {"url": data_url(picture(seed))}} for seed in seeds]
    return {"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}


class Slides(BaseTextEnv):
    """Shows a picture after the first reply."""

    def __init__(self, env_config, extras):
        super().__init__()

    def step(self, action):
        self.turns += 1
        done = self.turns == 2
        return {
            "observations": [] if done else [message(9)],
            "reward": sum(map(ord, action)) % 7,
            "done": done,
        }


skyrl_gym.register("slides", Slides)


@pytest.fixture
def slides(tmp_path, tiny_vlm):
    def write(*prompts):
        file = tmp_path / "slides.jsonl"
        file.write_text("\n".join(json.dumps({"prompt": [each], "env_class": "slides"}) for each in prompts))
        return f"data.train_data=[{file}]", f"trainer.policy.model.path={tiny_vlm()}", "generator.max_turns=2"

    return write


def test_the_gradient_is_skyrls_on_a_plain_model(tiny_vlm, make_client, monkeypatch):
    model, processor = pictured.PlainModel(tiny_vlm()), Processor(tiny_vlm())
    cfg = parse_overrides(
        [f"trainer.algorithm.temperature={TEMPERATURE}", "trainer.algorithm.kl_loss_coef=0.1"]
    )
    prompts, responses, masks, pictures = map(list, pictured.rollouts(model))
    sequences, real, response_mask, _, loss_mask, *_ = convert_prompts_responses_to_batch_tensors(
        0, prompts, responses, [[0.0] * len(row) for row in responses], masks
    )
    with torch.no_grad():
        current = naive_columns(reference.logprobs, model, (sequences, real), loss_mask.shape[1])
    columns = {"sequences": sequences, "attention_mask": real}
    columns |= {"response_mask": response_mask, "loss_mask": loss_mask}
    for seed, name in enumerate(("action_log_probs", "base_action_log_probs", "advantages")):
        columns[name] = current + pictured.noise(current.shape, 0.3, seed)
    columns["pixel_values"] = TensorList([as_tensor(map(processor.image, own)) for own in pictures])
    batch = TrainingInputBatch(columns)
    batch.metadata = {"response_length": loss_mask.shape[1]}
    client = make_client(model_name=tiny_vlm(), images=True, sampling_gpus=0)
    PolicyLoss(cfg.trainer).backward(Policy(client), batch)
    _, expected = skyrl_backward(model, cfg, batch, monkeypatch)
    reference.assert_same_gradient(reference.take_gradient(client), expected)


def test_a_run_trains_on_the_images_of_each_turn(train, slides, tiny_vlm):
    # SkyRL's generator tokenizes each reply's text again, so the model may draw only what survives that.
    letters = [index for index, token in enumerate(TOKENS) if token not in SPECIAL and token.isascii()]
    bias = ",".join(f"{index}:20" for index in letters[:60])
    logs, (batch,) = train(
        *slides(message(0), message(1), message(2, 3), message()),
        *(ON, "trainer.max_training_steps=1", "trainer.max_prompt_length=200"),
        f"generator.sampling_params.additional_kwargs={{logit_bias:{{{bias}}}}}".replace(":", ": "),
    )
    model, processor = pictured.PlainModel(tiny_vlm()), Processor(tiny_vlm())
    seeds = {processor.image(picture(seed)).key: seed for seed in (0, 1, 2, 3, 9)}
    seen = [tuple(seeds[image.key] for image in row) for row in images.of_batch(batch)]
    assert sorted(seen) == sorted([(0, 9), (1, 9), (2, 3, 9), (9,)] * 4)
    for ids, real, own in zip(batch["sequences"], batch["attention_mask"], seen, strict=True):
        model.show(ids[real.bool()].tolist(), map(picture, own))
    mask, rows = batch["loss_mask"] > 0, (batch["sequences"], batch["attention_mask"])
    with torch.no_grad():
        plain = naive_columns(lambda *given: reference.logprobs(*given[:2]), model, rows, mask.shape[1])
    torch.testing.assert_close(batch["base_action_log_probs"][mask], plain[mask], atol=1e-4, rtol=0)
    assert logs[1]["policy/grad_norm"] > 0


def test_a_task_with_an_image_column_needs_no_other_key(train, tiny_vlm, tmp_path):
    logs, (batch,) = train(
        *pictured.write_task(tmp_path),
        *(f"trainer.policy.model.path={tiny_vlm('idefics3')}", "trainer.max_prompt_length=200"),
        *("data.train_data=['task:train']", "environment.env_class=arctic_problems"),
        *("trainer.max_training_steps=1", "generator.sampling_params.logprobs=1"),
    )
    assert len({image.key for row in images.of_batch(batch) for image in row}) >= 3
    assert logs[1]["policy/grad_norm"] > 0
    trained = batch["loss_mask"] > 0
    later = trained & (trained.cumsum(1) > 1)  # SkyRL draws the first token with EOS left out
    gaps = (batch["rollout_logprobs"] - batch["base_action_log_probs"])[later]
    assert gaps.abs().max() < 1e-4


def test_images_that_the_model_would_not_see_are_refused(train, slides):
    with pytest.raises(ConfigError, match=f"slides.jsonl has images.*{ON}"):
        train(*slides(message(), message(0)))
    with pytest.raises(InputError, match=ON):  # the environment's
        train(*slides(*[message()] * 4))
    with pytest.raises(ConfigError, match="Video is not supported"):
        train(*slides({"role": "user", "content": [{"type": "video_url"}]}), ON)
    with pytest.raises(ConfigError, match=r"images beside generator\.batched"):
        train(*slides(message(0)), ON, "generator.batched=true")


def test_a_model_that_cannot_take_the_policys_images_is_refused(train, slides, tiny_vlm):
    critic = f"trainer.critic.model.path={tiny_vlm()}", "trainer.critic_mini_batch_size=4"
    with pytest.raises(ConfigError, match="a critic beside images"):
        train(*slides(message(0)), ON, *critic, "trainer.algorithm.advantage_estimator=gae")
    with pytest.raises(ConfigError, match="whose processor differs from the policy's"):
        train(*slides(message(0)), ON, f"trainer.ref.model.path={tiny_vlm('idefics3')}")
