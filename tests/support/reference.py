"""The naive reference: one row at a time through stock transformers with eager attention."""

import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from arctic_core import Sample
from arctic_core.futures import spawn
from arctic_core.transports.http.connection.endpoint import find_endpoint
from arctic_core.transports.http.connection.rest import RestClient
from arctic_core.transports.http.job.remote_checkpoints import Pointer, download
from tests.support.tiny_models import VOCAB_SIZE


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def distributions(model, token_ids, temperature=1.0):
    """Row `i` is the log-distribution of the token after token `i`."""
    return (model(torch.tensor([list(token_ids)]), use_cache=False).logits[0] / temperature).log_softmax(-1)


def logprobs(model, token_ids, temperature=1.0):
    """Entry `i` is the log-prob of token `i`."""
    rows = distributions(model, token_ids, temperature)
    return torch.stack([torch.tensor(0.0), *(rows[i - 1, token_ids[i]] for i in range(1, len(token_ids)))])


def entropies(model, token_ids, temperature=1.0):
    rows = distributions(model, token_ids, temperature)[:-1]
    return torch.cat([torch.zeros(1), -(rows.exp() * rows).sum(-1)])


def reply_logprobs(model, prompt, reply, temperature=1.0):
    with torch.no_grad():
        return logprobs(model, [*prompt, *reply.token_ids], temperature)[len(prompt) :].numpy()


def cross_entropy(model, samples, temperature=1.0):
    masked = [logprobs(model, row.token_ids, temperature)[torch.tensor(row.loss_mask)] for row in samples]
    return -torch.cat(masked).mean()


def gradient_of(loss, model):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


async def _download(endpoint, route, folder):
    rest = RestClient(endpoint)
    try:
        await download(rest, route, folder)
    finally:
        await rest.close()


def saved_state(client):
    """The trainer's weights and optimizer state, read through a checkpoint so that any backend will do."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(client.save_checkpoint(scratch).result().path)
        if (folder / Pointer.file_name).exists():
            route, folder = Pointer.read(folder).route, folder / "download"
            spawn(_download(find_endpoint(client.config), route, folder)).result()
        # The shards of a tensor are its rows, in the order of their files.
        pieces = defaultdict(list)
        for file in sorted(folder.rglob("*.safetensors")):
            for name, tensor in load_file(file).items():
                pieces[name].append(tensor)
        state = {name: torch.cat(own) if own[0].ndim else own[0].clone() for name, own in pieces.items()}
        client.delete_checkpoint(scratch).result()
        return state


def last_gradient(client):
    """The gradient of the last step. Needs beta1 = 0 and no clipping, as `make_client` sets them."""
    state = saved_state(client)
    return {
        name.removesuffix("/exp_avg"): tensor for name, tensor in state.items() if name.endswith("/exp_avg")
    }


def take_gradient(client):
    client.step(learning_rate=0).result()
    return last_gradient(client)


def assert_same_gradient(found, expected, tolerance=1e-4):
    """Each tensor within `tolerance` of its own size; one that is zero but for rounding, of the whole's."""
    assert found.keys() == expected.keys()
    whole = torch.stack([tensor.norm() for tensor in expected.values()]).norm()
    assert whole > 0
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * max(tensor.norm(), 1e-3 * whole), name


def assert_same_state(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def tokens(rng, length):
    return rng.integers(3, VOCAB_SIZE, length).tolist()


def make_sample(rng, prompt, reply, **changes):
    length = len(prompt) + len(reply)
    fields = {
        "loss_mask": [0] * len(prompt) + [1] * len(reply),
        "advantages": rng.normal(size=length),
        "old_logprobs": rng.normal(-4, 1, length),
        "ref_logprobs": rng.normal(-4, 1, length),
    }
    return Sample([*prompt, *reply], **fields | changes)


def grouped_samples(seed=0, reply_lengths=(1, 3, 40), prompt_lengths=(12, 7)):
    """Groups that share a prompt, interleaved. The prompts share their first three tokens."""
    rng = np.random.default_rng(seed)
    system = tokens(rng, 3)
    prompts = [system + tokens(rng, length - 3) for length in prompt_lengths]
    return [make_sample(rng, prompt, tokens(rng, length)) for length in reply_lengths for prompt in prompts]


def train(client, steps, first=0):
    for step in range(first, first + steps):
        client.fwd_bwd(grouped_samples(step))
        result = client.step().result()
    return result
