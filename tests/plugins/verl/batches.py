"""Batches in verl's layout, and verl's own loss on the naive reference model."""

import numpy as np
import torch
from verl.utils import tensordict_utils as tu
from verl.workers.utils.losses import ppo_loss

from tests.support import reference

TEMPERATURE = 0.8


def jagged(rows, dtype=torch.float32):
    return torch.nested.as_nested_tensor(
        [torch.as_tensor(row, dtype=dtype) for row in rows], layout=torch.jagged
    )


def make_batch(model, variant=0, **scalars):
    """Two groups, with observation tokens, one rejected row and one padding row."""
    rng = np.random.default_rng(variant)
    prompts = [reference.tokens(rng, length) for length in (9, 4)] * 4
    responses = [reference.tokens(rng, length) for length in (1, 3, 12, 7, 20, 5, 6, 1)]
    loss_mask = [np.ones(len(row)) for row in responses]
    loss_mask[4][5:9] = loss_mask[7][:] = 0
    response_mask = [row * (index != 5) for index, row in enumerate(loss_mask)]
    with torch.no_grad():
        current = [
            reference.logprobs(model, p + r, TEMPERATURE)[len(p) :].numpy()
            for p, r in zip(prompts, responses, strict=True)
        ]
    columns = {
        "prompts": jagged(prompts, torch.int64),
        "responses": jagged(responses, torch.int64),
        "input_ids": jagged([p + r for p, r in zip(prompts, responses, strict=True)], torch.int64),
        "loss_mask": jagged(loss_mask, torch.int64),
        "response_mask": jagged(response_mask, torch.int64),
        "advantages": jagged([rng.normal(size=len(row)) for row in responses]),
        "old_log_probs": jagged([row + rng.normal(0, 0.8, len(row)) for row in current]),
        "ref_log_prob": jagged([row + rng.normal(0, 1.5, len(row)) for row in current]),
        "rollout_is_weights": jagged([rng.uniform(0, 2, len(row)) for row in responses]),
    }
    return tu.get_tensordict(columns, {"temperature": TEMPERATURE, "global_batch_size": 8} | scalars)


def model_output(model, data, entropy):
    """As verl's engines give it: slot `i` is about token `i + 1`."""
    rows = [row.tolist() for row in data["input_ids"].unbind()]
    naive = {"log_probs": reference.logprobs, **({"entropy": reference.entropies} if entropy else {})}
    return {
        name: jagged([torch.cat([function(model, row, TEMPERATURE)[1:], torch.zeros(1)]) for row in rows])
        for name, function in naive.items()
    }


def verl_loss(model, actor_config, data):
    data = data.copy()
    tu.assign_non_tensor(data, dp_size=1, batch_num_tokens=data["loss_mask"].values().sum().item())
    return ppo_loss(actor_config, model_output(model, data, actor_config.entropy_coeff != 0), data)
