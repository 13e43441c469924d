"""Feeds payloads to arctic-platform's `grpo`, rank by rank, and gives the loss and its log-prob gradient."""

import json
import sys
from pathlib import Path

import torch
from processors import load

from arctic_platform import wire

compute_logprobs_post = load("compute_logprobs").compute_logprobs_post
cortex_grpo_loss = load("cortex_grpo").cortex_grpo_loss

results = {}
for file in Path(sys.argv[1]).glob("*.payload"):
    payload = wire.loads(file.read_bytes())
    logits = wire.loads(file.with_suffix(".logits").read_bytes()).requires_grad_()
    config = payload["processing"]["config"]
    losses = []
    for rows in torch.arange(len(logits)).tensor_split(config["dp_size"]):
        context = {name: tensor[rows] for name, tensor in payload["context"].items()}
        outputs = compute_logprobs_post({"logits": logits[rows]}, context, {}, "cpu")
        losses.append(cortex_grpo_loss(outputs, context, {}, config, "cpu")[0])
    loss = torch.stack(losses).mean()
    loss.backward()
    file.with_suffix(".gradient").write_bytes(wire.dumps(logits.grad))
    results[file.stem] = loss.item()
print(json.dumps(results))
