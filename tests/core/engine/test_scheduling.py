"""Pages, preemption, failures and syncs in a busy sampler."""

import copy
from itertools import count

import numpy as np
import pytest
import torch

from arctic_core import BackendError, InputError
from arctic_core.engine import devices
from arctic_core.engine.decoding import cache_budget, paged_attention
from arctic_core.engine.decoding.kv_cache import PAGE_TOKENS, KVCache
from arctic_core.engine.model.causal_lm import CausalLM
from tests.support import reference
from tests.support.ticking import generate, new_sampler, run, submit, sync
from tests.support.tiny_models import VOCAB_SIZE

PROMPT, POISON = [5, 9, 14, 7], 2
CPU = torch.device("cpu")


def assert_same_replies(found, expected):
    assert [reply.token_ids for reply in found] == [reply.token_ids for reply in expected]
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(own.logprobs, other.logprobs, atol=1e-4, rtol=0)


@pytest.fixture
def free_pages_hold_nan(monkeypatch):
    extend, write = KVCache.extend, KVCache.write

    def spoil(kv, table, num_pages):
        extend(kv, table, num_pages)
        for layer in kv.layers:
            layer[table.slots[-num_pages * PAGE_TOKENS :]] = torch.nan

    def spoil_new_layer(kv, layer, slots, key, value):
        if layer == len(kv.layers):
            write(kv, layer, slots, key, value).fill_(torch.nan)
        return write(kv, layer, slots, key, value)

    monkeypatch.setattr(KVCache, "extend", spoil)
    monkeypatch.setattr(KVCache, "write", spoil_new_layer)


@pytest.mark.parametrize(
    ("seed", "architecture"),
    list(enumerate(["llama", "llama", "mistral", "gpt_oss", "deepseek_v3", "bloom", "lfm2"])),
)
def test_late_arrivals_and_preemption_keep_to_the_budget_and_change_no_sample(
    seed, architecture, tiny_model, monkeypatch, free_pages_hold_nan
):
    rng, folder = np.random.default_rng(seed), tiny_model(architecture)
    if seed % 2:  # as with a large model on a GPU: several gathers a layer, and bursts
        monkeypatch.setattr(paged_attention, "GATHER_BYTES", {"cpu": 8192})
        monkeypatch.setattr("arctic_core.engine.sampler.BURST_TOKENS", {"cpu": 8})
    sampler, calls = new_sampler(folder, max_cache_tokens=400, max_tokens_per_micro_batch=64), []
    decoder, system = sampler._decoder, reference.tokens(rng, 21)
    prompts = [system[:shared] + reference.tokens(rng, own) for shared in (0, 5, 21) for own in (1, 11, 40)]
    while len(calls) < 10 or sampler.busy:
        if len(calls) < 10 and rng.random() < 0.4:
            params = {
                "n": int(rng.choice([1, 2, 5])),
                "max_tokens": int(rng.integers(1, 60)),
                "seed": len(calls),
            }
            own = [prompts[index] for index in rng.integers(len(prompts), size=2)]
            calls.append((own, params, submit(sampler, own, **params)))
        if sampler.busy:
            sampler.tick()
            assert decoder.num_held_tokens <= 400
            assert not sampler.model.shares_prompts or all(len(layer) <= 400 for layer in decoder.kv.layers)
    assert sampler._scheduler.num_preemptions
    if sampler.model.shares_prompts:
        decoder.prefix_cache.trim(0)
        assert decoder.kv.num_used == decoder.kv.num_pinned == 0

    roomy, model = new_sampler(folder), reference.load(folder)
    expected = [submit(roomy, own, **params) for own, params, _ in calls]
    run(roomy)
    assert not roomy._scheduler.num_preemptions
    for (own, _, future), unhindered in zip(calls, expected, strict=True):
        assert_same_replies(replies := future.result(0), unhindered.result(0))
        naive = reference.reply_logprobs(model, own[-1], replies[-1])
        np.testing.assert_allclose(replies[-1].logprobs, naive, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_large_max_tokens_does_not_limit_how_many_sequences_run(architecture, tiny_model):
    sampler = new_sampler(tiny_model(architecture), max_seq_len=1000, max_cache_tokens=1032)
    future = submit(sampler, [PROMPT], n=40, max_tokens=990, stop_token_ids=list(range(25)))
    assert run(sampler) == max(len(reply.token_ids) for reply in future.result(0))


def test_a_group_and_prompts_that_start_alike_store_their_prefix_once(tiny_model):
    sampler = new_sampler(tiny_model())
    submit(sampler, [[3] * 96 + [last] for last in (4, 5)], n=8, max_tokens=10)
    sampler.tick()
    sampler.tick()
    assert sampler._decoder.kv.num_used == 96 // PAGE_TOKENS + 2 + 16


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_sequences_end_even_with_no_free_memory(architecture, tiny_model, monkeypatch):
    sampler, prompts = new_sampler(tiny_model(architecture)), [PROMPT, PROMPT * 9]
    expected = generate(sampler, prompts, n=2, max_tokens=40)
    monkeypatch.setattr(cache_budget, "free_memory", lambda device: 0)
    sampler.empty_cache()
    future, sizes = submit(sampler, prompts, n=2, max_tokens=40), []
    run(sampler, lambda: sizes.append(sampler._decoder.num_held_tokens))
    assert max(sizes) <= 96
    assert_same_replies(future.result(0), expected)


def test_the_cache_leaves_room_for_a_trainer(tiny_model, monkeypatch):
    monkeypatch.setattr(cache_budget, "free_memory", lambda device: 10_000_000)
    monkeypatch.setattr(cache_budget, "working_memory", lambda device: 3_000_000)
    model = new_sampler(tiny_model()).model
    assert model.cache_bytes_per_token == 2 * 2 * 2 * 8 * 4  # layers, key and value, heads, dim, bytes
    for_training = 3_000_000 + 12 * sum(weight.numel() for weight in model.module.parameters())
    assert cache_budget.CacheBudget(model).measure(0) == (8_000_000 - for_training) // 256


@pytest.mark.parametrize("controller", ["", "memory"])
def test_a_containers_limit_bounds_the_memory(controller, tmp_path, monkeypatch):
    limit, usage, reclaimable = devices.CGROUP_MEMORY_FILES[controller]
    unlimited = str(2**63 - 4096) if controller else "max"
    for group, size in (("pod", "8000"), ("pod/container", unlimited)):
        (folder := tmp_path / controller / group).mkdir(parents=True)
        (folder / limit).write_text(f"{size}\n")
        (folder / usage).write_text("5000\n")
        (folder / "memory.stat").write_text(f"anon 4000\n{reclaimable} 700\n")
    (tmp_path / "own").write_text(f"3:cpu:/\n0:{controller}:/pod/container\n")
    monkeypatch.setattr(devices, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "CGROUP_ROOT", tmp_path)
    assert (devices.free_memory(CPU), devices.working_memory(CPU)) == (3700, 2000)


@pytest.mark.parametrize("architecture", ["bloom", "gptj", "mamba", "lfm2", "phi3"])
def test_the_plain_path_batches_prompts_of_different_lengths(architecture, tiny_model, monkeypatch):
    sampler, passes, real = new_sampler(tiny_model(architecture)), [], CausalLM.run
    monkeypatch.setattr(CausalLM, "run", lambda own, **inputs: passes.append(1) or real(own, **inputs))
    prompts, model = [PROMPT, [8], [6] * 9], reference.load(tiny_model(architecture))
    replies = generate(sampler, prompts, n=2, max_tokens=6)
    assert len(passes) == 6
    for prompt, reply in zip(prompts, replies[1::2], strict=True):
        np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(model, prompt, reply), atol=1e-4)


def test_a_model_that_padding_would_change_is_not_padded(tiny_model, monkeypatch):
    def without_mask(own, attention_mask=None, **inputs):
        return real(own, **inputs)

    folder, prompts, real = tiny_model("mamba"), [PROMPT, [8], [6] * 4], CausalLM.run
    monkeypatch.setattr(CausalLM, "run", without_mask)
    sampler, model = new_sampler(folder), reference.load(folder)
    assert not sampler.model.decodes_padded
    for prompt, reply in zip(prompts, generate(sampler, prompts, max_tokens=6), strict=True):
        np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(model, prompt, reply), atol=1e-4)


def test_padding_never_takes_a_batch_past_the_models_length(tiny_model, monkeypatch):
    sampler, model = new_sampler(tiny_model("bloom"), max_seq_len=32), reference.load(tiny_model("bloom"))
    submit(sampler, [[6] * 28], max_tokens=4)
    future, widths = submit(sampler, [PROMPT], max_tokens=28), []
    run(sampler, lambda: widths.extend(batch.width - 1 for batch in sampler._decoder._batches))
    assert max(widths) == 32
    (reply,) = future.result(0)
    np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(model, PROMPT, reply), atol=1e-4)


def test_a_call_that_bans_every_token_fails_before_it_runs(tiny_model):
    sampler = new_sampler(tiny_model())
    good = submit(sampler, [PROMPT], max_tokens=3)
    bad = submit(sampler, [PROMPT], min_tokens=2, stop_token_ids=list(range(1, VOCAB_SIZE)), ignore_eos=False)
    with pytest.raises(InputError, match="min_tokens=2 bans the stop tokens, and every token is one"):
        bad.result(0)
    run(sampler)
    assert len(good.result(0)[0].token_ids) == 3


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.parametrize("fault", ["nan", "exception"])
@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_a_row_that_breaks_the_model_fails_only_its_own_call(stage, fault, architecture, tiny_model):
    def spoil(_, arguments, embedded):
        if fault == "exception" and (arguments[0] == POISON).any():
            raise RuntimeError("on purpose")
        return embedded.masked_fill((arguments[0] == POISON)[..., None], torch.nan)

    sampler, prompts = new_sampler(tiny_model(architecture)), [PROMPT, [*PROMPT, 8, 8]]
    clean = {"n": 2, "max_tokens": 30, "min_tokens": 30, "stop_token_ids": [POISON]}
    expected = generate(sampler, prompts, **clean)
    sampler.empty_cache()
    sampler.model.module.get_input_embeddings().register_forward_hook(spoil)
    first = submit(sampler, prompts[:1], **clean)
    if stage == "prefill":
        bad = submit(sampler, [[*PROMPT, POISON, 3], [7]], max_tokens=100)
    else:  # it can draw nothing else
        others = [token for token in range(VOCAB_SIZE) if token != POISON]
        bad = submit(sampler, [PROMPT], max_tokens=100, min_tokens=100, stop_token_ids=others)
    last = submit(sampler, prompts[1:], **clean)
    for _ in range(5):
        sampler.tick()
    with pytest.raises(BackendError if fault == "nan" else RuntimeError, match=r"NaN or infinite|on purpose"):
        bad.result(0)
    run(sampler)
    assert_same_replies(first.result(0) + last.result(0), expected)


def test_a_batch_too_large_for_the_memory_goes_on_in_smaller_ones(tiny_model, monkeypatch):
    def limited(own, tokens, *rest):
        if isinstance(tokens, torch.Tensor) and len(tokens) > 2:
            raise torch.OutOfMemoryError("on purpose")
        return real(own, tokens, *rest)

    sampler, real = new_sampler(tiny_model()), CausalLM.run_packed
    expected = [generate(sampler, [[token]], max_tokens=9)[0] for token in range(3, 9)]
    monkeypatch.setattr(CausalLM, "run_packed", limited)
    futures = [submit(sampler, [[token]], max_tokens=9) for token in range(3, 9)]
    run(sampler)
    assert_same_replies([future.result(0)[0] for future in futures], expected)


def test_a_cancelled_call_frees_its_pages_and_its_place_in_the_queue(tiny_model):
    sampler = new_sampler(tiny_model(), max_concurrent_sequences=5)
    kept, cancelled = (
        submit(sampler, [PROMPT], max_tokens=9),
        submit(sampler, [[6] * 60], n=50, max_tokens=60),
    )
    sampler.tick()
    sampler.tick()
    assert sampler._decoder.kv.num_pinned == 2 + 4 + 4
    assert cancelled.cancel()
    sampler.tick()
    assert sampler._decoder.kv.num_pinned == 2
    assert run(sampler) == 6
    assert len(kept.result(0)[0].token_ids) == 9


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "lfm2"])
def test_after_a_sync_in_flight_each_logprob_is_that_of_the_weights_it_names(architecture, tiny_model):
    sampler = new_sampler(tiny_model(architecture), max_concurrent_sequences=5)
    models = [reference.load(tiny_model(architecture)).requires_grad_(False)]
    torch.manual_seed(0)
    for _ in range(2):
        models.append(copy.deepcopy(models[-1]))
        for weight in models[-1].parameters():
            weight.add_(torch.randn_like(weight) * 0.05)
    work = [(PROMPT, 3), (PROMPT, 30), ([8] * 20, 12), ([9], 4)]
    futures, ticks = [submit(sampler, [prompt], n=2, max_tokens=limit) for prompt, limit in work], count(1)
    run(
        sampler,
        lambda: (version := {6: 1, 15: 2}.get(next(ticks))) and sync(sampler, models[version], version),
    )

    spans = set()
    for (prompt, limit), future in zip(work, futures, strict=True):
        for reply in future.result(0):
            versions = reply.weight_versions or [reply.weight_version] * limit
            assert (len(versions), versions, versions[0]) == (limit, sorted(versions), reply.weight_version)
            assert (reply.weight_versions is None) == (len(set(versions)) == 1)
            naive = np.array([reference.reply_logprobs(model, prompt, reply) for model in models])
            np.testing.assert_allclose(reply.logprobs, naive[versions, range(limit)], atol=1e-4, rtol=0)
            spans.add(len(set(versions)))
    assert spans >= {1, 3}


def test_a_sync_in_flight_that_breaks_off_fails_the_replies(tiny_model):
    def pieces():
        raise ConnectionError("on purpose")
        yield

    sampler = new_sampler(tiny_model())
    future = submit(sampler, [PROMPT], max_tokens=9)
    sampler.tick()
    with pytest.raises(ConnectionError):
        sampler.load_weights(pieces())
    assert not sampler.busy
    with pytest.raises(BackendError, match="mixed weights"):
        future.result(0)
