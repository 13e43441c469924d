"""Under the names and with the arguments of `vllm._cpu_ops`. For decoder-only models."""

import torch


def rows(slots, starts):
    starts = starts.tolist()
    return [(row, slot, starts[row], starts[row + 1]) for row, slot in enumerate(slots.tolist())]


def gather_block_table_cpu(table, out, slots, num_blocks, _):
    for row, slot in enumerate(slots.tolist()):
        out[row, : num_blocks[slot]] = table[slot, : num_blocks[slot]]


def compute_slot_mapping_cpu(table, out, slots, starts, positions, size, enabled, padding):
    out.fill_(padding)
    for _, slot, a, b in rows(slots, starts) if enabled else ():
        out[a:b] = table[slot, positions[a:b] // size] * size + positions[a:b] % size


def compute_slot_mapping_kernel_impl(starts, positions, table, out, size):
    """For 0.24 and 0.33, which need none of the other bookkeeping."""
    compute_slot_mapping_cpu(table, out, torch.arange(len(starts) - 1), starts, positions, size, True, -1)


def prepare_mrope_positions_cpu(positions, of_prompts, shifts, slots, starts, prompt_lengths, done):
    for _, slot, a, b in rows(slots, starts):
        own = done[slot] + torch.arange(b - a)
        axes = of_prompts[slot * len(positions) :][: len(positions)]
        positions[:, a:b] = axes[:, own] if done[slot] < prompt_lengths[slot] else own + shifts[slot]


def prepare_prefill_inputs_cpu(ids, _, slots, starts, tokens, prompt_lengths, done):
    for _, slot, a, b in rows(slots, starts):
        if done[slot] < prompt_lengths[slot]:
            ids[a:b] = tokens[slot, done[slot] :][: b - a]


def get_prompt_logprobs_token_ids_cpu(count, starts, slots, done, tokens):
    out = torch.zeros(count, dtype=torch.int64)
    for _, slot, a, b in rows(slots, starts):
        following = tokens[slot, done[slot] + 1 :][: b - a]
        out[a : a + len(following)] = following
    return out


def prepare_pos_seq_lens_cpu(slots, starts, done, positions, lengths):
    lengths.zero_()
    for row, slot, a, b in rows(slots, starts):
        positions[a:b] = torch.arange(b - a) + done[slot]
        lengths[row] = done[slot] + b - a


def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prompt_lengths, *_):
    for row, slot, _, b in rows(slots, starts):
        if lengths[row] > prompt_lengths[slot]:
            ids[b - 1] = last[slot]
    return starts[1 : len(slots) + 1].long() - 1


def post_update_cpu(slots, done, last, counts, sampled, num_sampled, _, starts, tokens, totals):
    for row, slot, a, b in rows(slots, starts):
        done[slot] += b - a
        if num_sampled[row]:
            last[slot] = tokens[slot, totals[slot]] = token = sampled[row, 0]
            totals[slot] += 1
            if counts is not None:
                counts[slot, token] += 1


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, divide, *_):
    chosen = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if temperature := float(temperatures[slot]):
            random = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))))
            noise = torch.empty(logits.shape[1], dtype=torch.float64).exponential_(generator=random)
            chosen[row] = (logits[row] / (temperature if divide else 1) - noise.log()).argmax()
    return chosen


def apply_logit_bias_cpu(
    logits,
    slots,
    positions,
    _,
    __,
    num_biases,
    bias_ids,
    biases,
    min_lengths,
    num_stops,
    ___,
    stop_ids,
    *____,
):
    for row, slot in enumerate(slots.tolist()):
        logits[row, bias_ids[slot, : num_biases[slot]].long()] += biases[slot, : num_biases[slot]]
        if positions[row] + 1 < min_lengths[slot]:
            logits[row, stop_ids[slot, : num_stops[slot]].long()] = -torch.inf


def cpu_attn_reshape_and_cache(key, value, keys, values, places, *_, **__):
    used = (places >= 0).nonzero()[:, 0]
    block, offset = places[used] // keys.shape[2], places[used] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[used], value[used]


def cpu_attention_with_kv_cache(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    block_table,
    sliding_window,
    **rest,
):
    assert (rest["alibi_slopes"], rest["s_aux"], rest["softcap"] or 0) == (None, None, 0)
    for row, length, a, b in rows(seq_lens, query_start_loc):
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        key, value = (
            each[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for each in (key_cache, value_cache)
        )
        age = torch.arange(length - (b - a), length)[:, None] - torch.arange(length)
        seen = (age >= 0) & (age < (sliding_window if sliding_window > 0 else length))
        output[a:b] = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1), key, value, seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_prepack_moe_weight(weight, _):
    return weight


def cpu_fused_moe(out, hidden, gate_up, down, gate_up_bias, down_bias, shares, chosen, activation, *_):
    assert (activation, gate_up_bias, down_bias) == ("silu", None, None)
    gate, up = torch.einsum("tkih,th->tki", gate_up[chosen.long()], hidden).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up * shares[..., None]
    out.copy_(torch.einsum("tkhi,tki->th", down[chosen.long()], inner))
