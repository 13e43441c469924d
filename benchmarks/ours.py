"""Contenders that call our client, as a user's own loop would."""

import asyncio
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from harness import Clock
from workloads import LEARNING_RATE, Grpo, Requests, Rows, advantages

from arctic_core import ArcticRLClient, Sample, create_arctic_rl_client


@contextmanager
def serving(*arguments: str) -> Iterator[str]:
    """Runs a server command of `arctic-rl`, and gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("arctic-rl")), *arguments, "--port", str(port)]
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@contextmanager
def connected(model: str, via: str = "inprocess", **settings: Any) -> Iterator[ArcticRLClient]:
    servers = {"http": ["serve"], "cortex": ["serve", "--cortex-only"]}
    with serving(*servers[via]) if via in servers else nullcontext() as url:
        place = {"comm_protocol": via, "url": url}
        if via == "cortex":
            place = {"backend": "cortex", "cortex": {"base_url": url}}
        common = {"model_name": model, "dtype": "float32", "optimizer": {"lr": LEARNING_RATE}}
        with create_arctic_rl_client(common | place | settings) as client:
            yield client


def _tokenizer(work: Grpo, as_chat: bool = False) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(work.model)

    def encode(texts: list[str]) -> Any:
        if as_chat:
            chats = [[{"role": "user", "content": text.strip()}] for text in texts]
            return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        return tokenizer(texts)["input_ids"]

    return encode


def sampled(client: ArcticRLClient, prompts: list[list[int]], group_size: int, count: int) -> list[Sample]:
    replies = client.generate(prompts, {"n": group_size, "max_tokens": count, "ignore_eos": True}).result()
    texts, samples = [reply.text or str(reply.token_ids) for reply in replies], []
    for index, advantage in enumerate(advantages(texts, group_size)):
        prompt, reply = prompts[index // group_size], replies[index]
        pad, ones = [0] * len(prompt), np.ones(len(reply.token_ids))
        fields = [*pad, *ones], [*pad, *ones * advantage], pad + reply.logprobs
        samples.append(Sample(prompt + reply.token_ids, *fields))
    return samples


def grpo(work: Grpo, as_chat: bool = False, **settings: Any) -> None:
    encode = _tokenizer(work, as_chat)
    with connected(work.model, **settings) as client:
        for texts in (clock := Clock()).turns(work.steps):
            samples = sampled(client, encode(texts), work.group_size, work.new_tokens)
            clock.lap("sampling")
            client.fwd_bwd(samples)
            client.step()
            client.sync_weights().result()
            clock.lap("training")


def every_op(work: Grpo, **settings: Any) -> None:
    encode = _tokenizer(work)
    with connected(work.model, keep_checkpoints=1, **settings) as client:
        for texts in (clock := Clock()).turns(work.steps):
            samples = sampled(client, encode(texts), work.group_size, work.new_tokens)
            clock.lap("generate")
            client.fwd_no_grad(samples).result()
            clock.lap("score")
            client.fwd_bwd(samples).result()
            clock.lap("fwd_bwd")
            client.step().result()
            clock.lap("step")
            client.sync_weights().result()
            clock.lap("sync")
            saved = client.save_checkpoint().result()
            clock.lap("save")
            client.load_checkpoint(saved.path).result()
            clock.lap("load")


def update(client: ArcticRLClient, rows: list[tuple[list[int], int]]) -> None:
    samples = [Sample(row, np.arange(len(row)) >= len(row) - count) for row, count in rows]
    client.fwd_bwd(samples, "cross_entropy")
    client.step().result()


def training(work: Rows) -> None:
    with connected(work.model, sampling_gpus=0) as client:
        for rows in Clock().turns(work.steps):
            update(client, rows)


def sampling(work: Requests, forgets: bool = False) -> None:
    with connected(work.model, training_gpus=0) as client:
        for requests in Clock().turns(work.steps):
            for _ in range(work.turns):
                calls = [
                    client.generate([prompt], {"max_tokens": count, "ignore_eos": True})
                    for prompt, count in requests
                ]
                requests = [
                    ([*prompt, *call.result()[0].token_ids, *work.observation], count)
                    for (prompt, count), call in zip(requests, calls, strict=True)
                ]
                if forgets:
                    client.reset_prefix_cache().result()


def legacy(work: Grpo) -> None:
    """The step as arctic-platform's callers write it: text in, padded tensors, and `async`."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from arctic_platform.rl import ArcticRLClientConfig, create_arctic_rl_client

    encode, count = _tokenizer(work), work.new_tokens
    config = ArcticRLClientConfig(model_name=work.model, training_gpus=1, sampling_gpus=1)
    client = create_arctic_rl_client(config)

    async def step(texts: list[str]) -> None:
        replies = await client.generate(
            texts, {"n": work.group_size, "max_tokens": count, "ignore_eos": True}
        )
        prompts = [torch.tensor(prompt) for prompt in encode(texts) for _ in range(work.group_size)]
        heads = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        rows = torch.cat([heads, torch.tensor([reply["token_ids"] for reply in replies])], dim=1)
        gains = torch.tensor(advantages([reply["text"] for reply in replies], work.group_size)).float()
        batch = {
            "input_ids": rows.clamp(min=0),
            "attention_mask": (rows >= 0).long(),
            "response_mask": torch.ones(len(rows), count),
            "advantages": gains[:, None].expand(-1, count),
            "old_log_probs": torch.tensor([reply["logprobs"] for reply in replies]),
        }
        await client.fwd_bwd({"batch": batch, "meta": {}}, {"loss_fn": "verl_grpo"})
        await client.step()
        await client.sync_weights()

    for texts in Clock().turns(work.steps):
        asyncio.run(step(texts))
    client.shutdown()


def tinker(work: Grpo, rank: int) -> None:
    import tinker
    from tinker import types

    encode = _tokenizer(work)
    with serving("tinker", work.model) as url:
        service = tinker.ServiceClient(base_url=url, api_key="tml-local")
        trainer = service.create_lora_training_client(work.model, rank=rank)
        sampler = trainer.save_weights_and_get_sampling_client()
        params = types.SamplingParams(max_tokens=work.new_tokens)
        for texts in (clock := Clock()).turns(work.steps):
            prompts, data = encode(texts), []
            calls = [
                sampler.sample(types.ModelInput.from_ints(row), work.group_size, params) for row in prompts
            ]
            for prompt, call in zip(prompts, calls, strict=True):
                replies, pad = call.result().sequences, [0.0] * (len(prompt) - 1)
                gains = advantages([str(reply.tokens) for reply in replies], work.group_size)
                for reply, gain in zip(replies, gains.tolist(), strict=True):
                    row = [*prompt, *reply.tokens]
                    inputs = {
                        "target_tokens": row[1:],
                        "logprobs": [*pad, *reply.logprobs],
                        "advantages": pad + [gain] * len(reply.tokens),
                    }
                    model_input = types.ModelInput.from_ints(row[:-1])
                    data.append(types.Datum(model_input=model_input, loss_fn_inputs=inputs))
            clock.lap("sampling")
            trainer.forward_backward(data, "ppo")
            trainer.optim_step(types.AdamParams(learning_rate=LEARNING_RATE)).result()
            sampler = trainer.save_weights_and_get_sampling_client()
            clock.lap("training")
