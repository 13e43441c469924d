"""An image is encoded once for its group, and rows with different images share nothing."""

import numpy as np
import pytest
import torch

from arctic_core import Processor, Prompt, Sample
from arctic_core.api.sampling_params import SamplingParams, sequence_requests
from arctic_plugins.adapter.policy import Policy
from tests.support import reference
from tests.support.tiny_vlms import SPECIAL, Reference, chats, grouped_rows, picture, samples_of, turn

TEXT_ONLY = {"logit_bias": dict.fromkeys(range(len(SPECIAL)), -100), "max_tokens": 4}


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_a_group_that_fills_many_micro_batches_is_encoded_once(
    family, tiny_vlm, make_client, encoded_patches
):
    folder, wide, tall = tiny_vlm(family), picture(2, 140, 56), picture(3, 84, 112)
    groups = [[turn("See", wide, "and", tall)], [turn(picture(0), "What?")], [turn("No picture.")]]
    rows = [(chat, [40 + index] * 30) for index in range(3) for chat in groups]
    settings = {"max_tokens_per_micro_batch": 64, "activation_checkpointing": True}
    client, processor = make_client(folder, images=True, **settings), Processor(folder)
    samples = samples_of(processor, rows)
    for op in (
        lambda: client.generate(list(map(processor.chat, groups)), TEXT_ONLY | {"n": 3}),
        lambda: client.fwd_no_grad(samples),
        lambda: client.fwd_bwd(samples, "cross_entropy"),
    ):
        encoded_patches.clear()
        op().result()
        assert len(encoded_patches) == 3
    plain = Reference(folder)
    expected = reference.gradient_of(plain.cross_entropy(rows), plain.model)
    reference.assert_same_gradient(reference.take_gradient(client), expected)


def test_rows_that_differ_in_their_pixels_alone_share_no_cache_seed_or_kept_pass(tiny_vlm, make_client):
    folder = tiny_vlm()
    client, processor, plain = make_client(folder, images=True), Processor(folder), Reference(folder)
    prompts = [processor.chat(chat) for chat in chats()[:2]]
    assert prompts[0].token_ids.tolist() == prompts[1].token_ids.tolist()
    for chat, prompt in zip(chats(), prompts, strict=False):  # the second finds the first in the prefix cache
        (reply,) = client.generate([prompt], TEXT_ONLY).result()
        np.testing.assert_allclose(reply.logprobs, plain.logprobs(chat, reply.token_ids).detach(), atol=1e-4)
    seeds = [
        sequence_requests([each], SamplingParams(seed=0), client.capabilities)[0].seed for each in prompts
    ]
    assert seeds[0] != seeds[1]

    rows = [[(chat, [40, 41])] for chat in chats()[:2]]
    (first, second), policy = (samples_of(processor, each) for each in rows), Policy(client)
    policy.score(first, 1.0)
    assert policy.has_scored(first, 1.0)
    assert not policy.has_scored(second, 1.0)
    for trained, own in ((first, rows[0]), (first, rows[0]), (second, rows[1])):
        client.fwd_no_grad(first)  # from the second round on, the trainer keeps this pass
        client.fwd_bwd(trained, "cross_entropy")
        expected = reference.gradient_of(plain.cross_entropy(own), plain.model)
        reference.assert_same_gradient(reference.take_gradient(client), expected)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_a_later_turn_encodes_only_its_new_image(family, tiny_vlm, make_client, encoded_patches):
    folder, chat = tiny_vlm(family), chats()[2]
    client, processor = make_client(folder, images=True, training_gpus=0), Processor(folder)
    client.generate([processor.chat(chat[:1])], TEXT_ONLY).result()
    encoded_patches.clear()
    replies = client.generate([processor.chat(chat)], TEXT_ONLY | {"n": 2}).result()
    assert len(encoded_patches) == 1
    for reply in replies:
        expected = Reference(folder).logprobs(chat, reply.token_ids).detach()
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_a_placeholder_that_the_policy_drew_is_text(family, tiny_vlm, make_client):
    folder = tiny_vlm(family)
    client, processor = make_client(folder, images=True), Processor(folder)
    prompt = processor.chat(chats()[0])
    params = {"max_tokens": 3, "logit_bias": {processor.placeholder: 100}}
    (reply,) = client.generate([prompt], params).result()
    assert reply.token_ids == [processor.placeholder] * 3
    sample = Sample([*prompt.token_ids, *reply.token_ids], images=prompt.images)
    scored = client.fwd_no_grad([sample]).result().logprobs[0]
    np.testing.assert_allclose(scored[-3:], reply.logprobs, atol=1e-4)
    # A next turn places its image after them.
    again = Prompt([*sample.token_ids, *prompt.token_ids], prompt.images * 2)
    assert (again.keyed_ids == processor.placeholder).sum() == 3
    assert client.generate([again], {"max_tokens": 1}).result()[0].token_ids


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 2}}, {"freeze_vision_tower": True}], ids=str)
def test_features_follow_the_weights_into_the_sampler_the_reference_and_an_export(
    settings, tiny_vlm, make_client, tmp_path, encoded_patches
):
    folder, rows = tiny_vlm("qwen3_vl"), grouped_rows((4,))
    client, processor = make_client(folder, images=True, log_prob_gpus=1, **settings), Processor(folder)
    samples, prompts = samples_of(processor, rows), list(map(processor.chat, chats()))
    client.generate(prompts, TEXT_ONLY).result()
    client.fwd_no_grad(samples).result()
    encoded_patches.clear()
    for _ in range(2):
        client.fwd_bwd(samples, "cross_entropy")
        client.step().result()
    assert bool(encoded_patches) != ("freeze_vision_tower" in settings)
    client.sync_weights()
    client.export_hf(tmp_path / "export").result()
    before, after = Reference(folder), Reference(tmp_path / "export")
    towers = [
        torch.cat([each.flatten() for each in own.model.model.visual.parameters()]) for own in (before, after)
    ]
    assert torch.equal(*towers) == ("freeze_vision_tower" in settings)

    for plain, is_reference in ((after, False), (before, True), (after, False)):
        found = client.fwd_no_grad(samples, reference_model=is_reference).result().logprobs
        for own, row in zip(found, rows, strict=True):
            np.testing.assert_allclose(own[-4:], plain.logprobs(*row).detach(), atol=1e-4)
    for chat, reply in zip(chats(), client.generate(prompts, TEXT_ONLY).result(), strict=True):
        np.testing.assert_allclose(reply.logprobs, after.logprobs(chat, reply.token_ids).detach(), atol=1e-4)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_adapter_has_pefts_gradient_and_leaves_a_frozen_tower_out(frozen, tiny_vlm, make_client, tmp_path):
    import peft

    folder, rows = tiny_vlm("idefics3"), grouped_rows((4,))
    lora = {"rank": 2, "exclude_modules": ["k_proj"]}
    client = make_client(folder, images=True, sampling_gpus=0, lora=lora, freeze_vision_tower=frozen)
    samples = samples_of(Processor(folder), rows)
    client.fwd_bwd(samples, "cross_entropy")
    client.step()
    client.export_hf(tmp_path / "adapter", adapter_only=True).result()
    plain = Reference(folder)
    peft.PeftModel.from_pretrained(plain.model, tmp_path / "adapter", is_trainable=True).eval()
    expected = reference.gradient_of(plain.cross_entropy(rows), plain.model)
    assert any("vision_model" in name for name in expected) != frozen
    assert not any("k_proj" in name for name in expected)
    client.fwd_bwd(samples, "cross_entropy")
    reference.assert_same_gradient(reference.take_gradient(client), expected)


def test_bfloat16_stays_close(tiny_vlm, make_client):
    folder, rows = tiny_vlm("gemma3"), grouped_rows((9,))
    client, plain = make_client(folder, images=True, dtype="bfloat16"), Reference(folder)
    assert client.capabilities.shares_prompts
    client.fwd_bwd(samples_of(Processor(folder), rows), "cross_entropy")
    expected = reference.gradient_of(plain.cross_entropy(rows), plain.model)
    found = reference.take_gradient(client)
    flat = [torch.cat([own[name].flatten() for name in expected]) for own in (found, expected)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.99
