"""Images under verl: what is sampled and trained, against plain transformers, and what is refused."""

import asyncio
import pickle
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest
import torch
from pyarrow import parquet
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass

from arctic_core import ConfigError, InputError, UnsupportedError
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.verl import images
from arctic_plugins.verl.actor import Actor
from arctic_plugins.verl.backend import ArcticBackend
from arctic_plugins.verl.loss import ActorLoss
from arctic_plugins.verl.rollout_server import RolloutServer
from arctic_plugins.verl.settings import actor_config, client_config
from arctic_plugins.verl.tensors import in_repeatable_order, response_samples
from tests.plugins import pictured
from tests.plugins.verl.batches import TEMPERATURE, jagged, verl_loss
from tests.plugins.verl.launches import HERE, launcher_in
from tests.support import reference
from tests.support.tiny_vlms import IDS, picture, png

ACTOR, PLACEHOLDER = "actor_rollout_ref.actor", IDS["<|image_pad|>"]


@pytest.fixture(scope="module")
def config(verl_config, tiny_vlm):
    return verl_config(
        f"actor_rollout_ref.model.path={tiny_vlm()}",
        *("+remote_backend.images=true", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef=0.1"),
    )


@pytest.fixture
def model(tiny_vlm):
    return pictured.PlainModel(tiny_vlm())


def loop_output(**media):
    return SimpleNamespace(multi_modal_data=media, mm_processor_kwargs=None)


def make_batch(model, config):
    prompts, responses, masks, pictures = pictured.rollouts(model)
    rows = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
    with torch.no_grad():
        pairs = zip(rows, masks, strict=True)
        current = [reference.logprobs(model, row, TEMPERATURE)[-len(mask) :] for row, mask in pairs]
    whole = {"prompts": prompts, "responses": responses, "input_ids": rows}
    whole |= {"loss_mask": masks, "response_mask": masks}
    columns = {name: jagged(own, torch.int64) for name, own in whole.items()}
    for seed, name in enumerate(("old_log_probs", "ref_log_prob", "advantages")):
        columns[name] = jagged([row + pictured.noise(row.shape, 0.3, seed) for row in current])
    columns["multi_modal_inputs"] = [images.row_inputs(config, loop_output(images=own)) for own in pictures]
    return tu.get_tensordict(columns, {"temperature": TEMPERATURE, "global_batch_size": len(rows)}), current


@pytest.mark.parametrize("scored_before", [False, True])
def test_the_gradient_is_verls_on_a_plain_model(scored_before, config, model, make_client, tiny_vlm):
    (data, current), actor = make_batch(model, config), omega_conf_to_dataclass(actor_config(config))
    policy = Policy(make_client(model_name=tiny_vlm(), images=True, sampling_gpus=0, log_prob_gpus=1))
    if scored_before:
        policy.score(response_samples(data), TEMPERATURE)
        scores = Actor(actor_config(config), policy.client).log_probs(data, reference=True)["log_probs"]
        for row, expected, mask in zip(scores.unbind(), current, data["loss_mask"].unbind(), strict=True):
            torch.testing.assert_close(row[-len(mask) - 1 : -1] * mask, expected * mask, atol=1e-4, rtol=0)
    ActorLoss(actor).backward(policy, in_repeatable_order(data))
    expected = reference.gradient_of(verl_loss(model, actor, data)[0], model)
    reference.assert_same_gradient(reference.take_gradient(policy.client), expected)


def test_the_rollout_server_samples_from_the_pictures(config, model):
    prompt, params = model.tokens("{}What?", picture(0)), {"temperature": 0.8, "logprobs": True}
    params["logit_bias"] = {PLACEHOLDER: -100}  # a plain model fails on one in a reply

    async def run():
        backend = ArcticBackend.from_config(config)
        server = RolloutServer(config, backend.reconnect_handle())
        try:
            for seed in range(2):
                reply = await server.generate(prompt, params, image_data=[picture(seed)])
                reply = pickle.loads(pickle.dumps(reply))
                model.show(prompt + reply.token_ids, [picture(seed)])
                rows = reference.distributions(model, prompt + reply.token_ids, 0.8)[len(prompt) - 1 : -1]
                rows = rows.detach().index_fill(1, torch.tensor(PLACEHOLDER), -torch.inf).log_softmax(1)
                expected = rows[range(len(rows)), reply.token_ids]
                np.testing.assert_allclose(reply.log_probs, expected, atol=1e-4)
            with pytest.raises(InputError, match="no image fills"):
                await server.generate(prompt, params)
            with pytest.raises(UnsupportedError, match="Video"):
                await server.generate(prompt, params, video_data=["frames"])
        finally:
            await backend.destroy()

    asyncio.run(run())


def test_media_that_would_be_lost_are_refused(config):
    with pytest.raises(UnsupportedError, match="Audio"):
        images.row_inputs(config, loop_output(audios=["sound"]))
    with pytest.raises(InputError, match="has left out"):
        images.refuse_unseen([{"role": "user", "content": [{"type": "image_url"}]}], [loop_output()])
    with pytest.raises(InputError, match="as 'images'"):
        images.row_inputs(config, loop_output(image=[picture(0)]))
    with pytest.raises(InputError, match="agent loop manager of your own"):
        images.of_rows([{"pixel_values": torch.zeros(1)}])


def test_the_data_says_whether_there_are_images(config, tmp_path):
    config, file = config.copy(), tmp_path / "rows.parquet"
    config.remote_backend.images, config.data.custom_cls.path = None, "users_dataset.py"
    config.data.train_files = config.data.val_files = str(file)
    config.actor_rollout_ref.actor.freeze_vision_tower = True

    def derived(**columns):
        parquet.write_table(pyarrow.table(columns), file)
        found = client_config(config)
        return found.images, found.freeze_vision_tower

    def chat(kind):
        return [[{"role": "user", "content": [{"type": kind}]}]]

    assert derived(images=[None, []]) == derived(prompt=chat("text")) == (False, False)
    assert derived(images=[None] * 200 + [[png(picture(0))]]) == derived(prompt=chat("image")) == (True, True)
    with pytest.raises(ConfigError, match="video, as the column 'videos'"):
        derived(videos=[["clip.mp4"]])
    with pytest.raises(ConfigError, match="Audio is not supported"):
        derived(prompt=chat("audio"))


def test_a_task_and_a_tool_show_images_to_a_model_that_verl_has_no_processor_for(tmp_path, tiny_vlm):
    pictured.write_task(tmp_path)
    tool = ["enable=true", "max_assistant_turns=2", "format=always_looks"]
    result, metrics = launcher_in(tmp_path, lambda: tiny_vlm("idefics3"))(
        *("data.train_files=task.csv", "data.val_files=task.csv", "data.train_batch_size=5"),
        *("data.max_response_length=160", "data.max_prompt_length=200", f"{ACTOR}.ppo_mini_batch_size=5"),
        *(f"actor_rollout_ref.rollout.multi_turn.{key}" for key in tool),
        f"actor_rollout_ref.rollout.multi_turn.function_tool_path={HERE / 'picture_tool.py'}",
        "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent",
        *("trainer.total_training_steps=1", "trainer.val_before_train=false", "trainer.test_freq=-1"),
    )
    assert result.returncode == 0
    assert metrics[1]["training/num_turns/max"] == 4
    assert metrics[1]["actor/grad_norm"] > 0
    assert metrics[1]["actor/logprob_gap"] < 1e-4
