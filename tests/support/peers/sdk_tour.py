"""Snowflake's unmodified SDK uses each part of a server on loopback, and reports what it saw."""

import json
import sys
from pathlib import Path

import requests
import torch
from cortex_training import CortexTrainingClient, SubJobConfig, wire

url, model = sys.argv[1:]
client = CortexTrainingClient(url, "DB", "PUBLIC", poll_interval=0.02)
shared = {"max_seq_len": 64, "n_gpus": 1, "dtype": "float32"}
training = SubJobConfig.training_job(
    model, optimizer={"name": "AdamW", "lr": 1e-2}, train_batch_size=2, **shared
)
job = client.create_job([training, SubJobConfig.sampling_job(model, **shared)], idle_timeout_seconds=300)
seen = {"job": job, "sub_jobs": sorted(each["sub_job_id"] for each in client.wait_for_job(job)["sub_jobs"])}
seen["in_use"] = client.get_capacity()["in_use_gpus"]
seen["listed"] = job in [each["job_id"] for each in client.list_jobs("running")]


def result(request_id):
    return client.poll_request(job, request_id)


def save(**options):
    return result(client.save(job, **options))["stage_path"].split("/checkpoints/")[1].split("/")[0]


def greedy():
    params = {"max_tokens": 4, "temperature": 0, "logprobs": 0}
    return result(client.generate(job, [[4, 5, 6], "hello"], params))["results"]


rows = torch.tensor([[4, 5, 6, 7, 8, 9, 10], [4, 5, 6, 7, 8, 9, 10]])
labels = torch.cat([rows[:, 1:], torch.full((2, 1), -100)], dim=1)
frame = wire.dumps({"args": (), "kwargs": {"input_ids": rows, "labels": labels}})


def train(steps):
    # Submitted without waiting, so the server must keep them in order.
    submitted = [(client.forward_backward(job, frame), client.step(job)) for _ in range(steps)]
    return [(result(loss)["avg_loss"], result(step)["global_steps"]) for loss, step in submitted]


seen["before"] = greedy()
seen["first"] = train(8)
client._MAX_FWD_BWD_BYTES = 8192 + 200  # from here on, each request takes several chunks
seen["unsynced"] = greedy()
result(client.weight_sync(job, f"{job}:training:0", [f"{job}:sampling:0"]))
client.reset_prefix_cache(job)
seen["after"] = greedy()
saved = save()
seen["second"] = train(2)
result(client.load(job, saved))
seen["again"] = train(2)
seen["forward"] = result(client.forward(job, frame, sub_job_type="training")["request_id"])[
    "logprobs"
].tolist()

exported = save(checkpoint_type="weights-only")
Path("export").mkdir()
for file in client.export_checkpoint(job, exported)["files"]:
    Path("export", file["filename"]).write_bytes(requests.get(file["url"], timeout=30).content)
client.delete_checkpoint(job, saved)
seen["checkpoints"] = [
    (each["checkpoint_type"], each["global_steps"]) for each in client.list_checkpoints(job)
]

stream, seen["events"] = client.generate_stream(job, [[4], [5]], {"max_tokens": 2})["request_id"], []
while "done" not in seen["events"]:
    seen["events"] += [
        event["type"] for event in client.get_request_status(job, stream, max_events=2)["events"]
    ]
seen["logs"] = [
    entry["_raw"] for entry in client.stream_logs(job, sub_job_type="training", max_lines=5, follow=False)
]
client.cancel_job(job)
client.cancel_job(job)
seen["status"] = client.get_job(job)["status"]

source = {"checkpoint_id": exported, "source_job_id": job}
job = client.create_job([SubJobConfig.sampling_job(model, source_checkpoint_info=source, **shared)])
client.wait_for_job(job)
seen["served"] = greedy()
client.cancel_job(job)
print(json.dumps(seen))
