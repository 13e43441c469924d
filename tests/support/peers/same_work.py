"""Each of Snowflake's two clients does one round of RL, with its own payload builders, at its own address.

Prints the keys that arctic-platform's `grpo` reads.
"""

import json
import sys

import torch
from arctic_platform.client import ArcticRLClient
from arctic_platform.client.config import ArcticClientConfig
from arctic_platform.integrations._cortex_shared import to_cortex_fwd_bwd_payload
from cortex_training import CortexTrainingClient, SubJobConfig
from cortex_training.client import build_forward_backward_payload
from processors import load

sdk_url, platform_url, model = sys.argv[1:]
PROMPTS, PARAMS = [[4, 5, 6], [7, 8]], {"max_tokens": 2, "temperature": 0.7}
ADAM = {"lr": 1e-2, "betas": [0.0, 0.999], "eps": 1e-8, "weight_decay": 0.0}
LORA = {"peft_type": "Lora", "r": 4, "lora_alpha": 16, "target_modules": ["q_proj"]}
ids = torch.tensor([[4, 5, 6, 7, 8], [7, 8, 9, 0, 0]])
real = (ids != 0).long()
targets = torch.tensor([[0, 0, 1, 1, 0], [0, 1, 0, 0, 0]])


def sdk_round():
    client = CortexTrainingClient(sdk_url, "LOCAL", "PUBLIC", poll_interval=0.02)
    shared = {"max_seq_len": 64, "n_gpus": 1, "dtype": "bfloat16", "seed": 0}
    training = SubJobConfig.training_job(
        model,
        optimizer={"name": "AdamW", **ADAM},
        train_batch_size=1,
        gradient_clipping=1.0,
        extra_training={"peft_config": LORA},
        **shared,
    )
    sampling = SubJobConfig.sampling_job(model, extra_sampling={"peft_config": LORA}, **shared)
    client.get_capacity("H200")
    job = client.create_job(
        [sampling, training],
        experiment_name="same",
        hardware="H200",
        idle_timeout_seconds=300,
        pending_timeout_seconds=300,
    )
    client.wait_for_job(job)

    def result(request_id):
        return client.poll_request(job, request_id)

    trainer, sampler = f"{job}:training:0", f"{job}:sampling:0"
    result(client.generate(job, PROMPTS, [PARAMS] * 2))
    frame = build_forward_backward_payload(
        {"input_ids": ids.tolist(), "attention_mask": real.tolist()}
        | {"include_attention_mask": True, "position_ids": "arange"}
    )
    result(client.forward(job, frame, sub_job_id=trainer, sub_job_type="training")["request_id"])
    result(client.forward_backward(job, frame))
    result(client.step(job, 1e-2))
    result(client.weight_sync(job, trainer, [sampler], weight_format="lora"))
    client.reset_prefix_cache(job, sub_job_id=sampler)
    result(client.save(job, checkpoint_type="resumable"))
    (saved,) = (each["checkpoint_id"] for each in client.list_checkpoints(job))
    result(client.load(job, saved))
    client.delete_checkpoint(job, saved)
    client.cancel_job(job)


def platform_round():
    engine = {"train_batch_size": 1, "optimizer": {"type": "AdamW", "params": ADAM}}
    config = ArcticClientConfig(
        model_name=model,
        max_seq_len=64,
        training_gpus=1,
        sampling_gpus=1,
        training={"ds_config": engine, "peft": LORA},
        backend={"type": "remote", "base_url": platform_url, "database": "LOCAL", "schema": "PUBLIC"},
    )
    with ArcticRLClient(config) as client:
        client.transport.poll_interval = 0.02
        client.generate(PROMPTS, PARAMS)
        batch = {
            "input_ids": ids,
            "attention_mask": real,
            "loss_mask": targets,
            "advantages": targets.float(),
        }
        meta = {"batch_num_tokens": int(targets.sum())}
        client.fwd_bwd(to_cortex_fwd_bwd_payload({"batch": batch, "meta": meta}))
        client.step(1e-2)
        client.sync_weights(weight_format="lora")
        client.save_checkpoint()


sdk_round()
platform_round()
print(json.dumps(sorted(load("grpo")._GRPO_CONFIG_KEYS)))
