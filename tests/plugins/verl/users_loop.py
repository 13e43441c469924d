"""An agent loop with stragglers, and a callback that keeps the rows that each step has trained on."""

import asyncio
import pickle
from pathlib import Path

import transfer_queue as tq
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

SPANNING_PROMPT, ENDLESS_PROMPT, FAILING_PROMPT = 0, 14, 1
FIELDS = ["input_ids", "rollout_log_probs", "old_log_probs"]


class Stragglers(SingleTurnAgentLoop):
    async def run(self, sampling_params, **row):
        index = None if "Held out" in str(row["raw_prompt"]) else row["extra_info"]["index"]
        if index == FAILING_PROMPT:
            raise ConnectionError("the sandbox is gone")
        if index not in (SPANNING_PROMPT, ENDLESS_PROMPT):
            return await super().run(sampling_params | {"max_tokens": 8}, **row)
        # Lengths differ, so that a group's rollouts are not all between two replies when the sync comes.
        long = sampling_params | {"ignore_eos": True, "max_tokens": 300 + 37 * row["session_id"]}
        try:
            while True:
                output = await super().run(long, **row)
                if index == SPANNING_PROMPT and output.extra_fields["max_global_steps"] > 0:
                    return output
        except asyncio.CancelledError:
            Path("cancelled").touch()
            raise


class KeepRows:
    def __init__(self, config):
        pass

    def on_save(self, checkpoint_dir, global_step, **_):
        tags = tq.kv_list()["train"]
        # A prompt leaves the queue when it is taken for training, and its rollouts when the step ends.
        keys = [key for key in tags if key.split("_")[0] not in tags]
        data = tq.kv_batch_get(keys=keys, partition_id="train", select_fields=FIELDS)
        rows = [
            tags[key] | {name: data[name][index].clone() for name in FIELDS} for index, key in enumerate(keys)
        ]
        Path(f"rows-{global_step}.pickle").write_bytes(pickle.dumps(rows))
