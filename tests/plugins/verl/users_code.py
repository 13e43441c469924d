"""What a recipe names by path: rewards, and a callback that changes the estimator at each step."""

import pickle
import time
from collections import Counter
from pathlib import Path

ESTIMATORS = [
    *("grpo", "grpo_vectorized", "grpo_passk", "gdpo", "remax", "rloo", "rloo_vectorized", "opo", "gpg"),
    *(
        "reinforce_plus_plus",
        "reinforce_plus_plus_baseline",
        "optimal_token_baseline",
        "tir_optimal_token_baseline",
    ),
]
CALLS = Counter()


def vowels(solution_str, **_):
    parts = {
        "vowels": sum(letter in "aeiou" for letter in solution_str) / 10,
        "length": len(solution_str) / 10,
    }
    return {"score": parts["vowels"], "acc": parts["vowels"], **parts}


def troubled(solution_str, **_):
    """A resume needs the same reward, so a file in the run's directory says what goes wrong."""
    CALLS["troubled"] += 1
    trouble = Path("trouble").read_text()
    if trouble == "fails once" and CALLS["troubled"] == 10:
        raise ConnectionError("the judge is busy")
    if trouble == "hangs in step 3" and CALLS["troubled"] == 4 + 2 * 16 + 5:  # after validation and two steps
        Path("hanging").touch()
        time.sleep(300)
    return vowels(solution_str)


def broken(extra_info, **_):
    return 1 / (extra_info["index"] % 2)


class NextEstimator:
    def __init__(self, config):
        self.config = config

    def on_save(self, trainer, global_step, checkpoint_dir, **_):
        import transfer_queue as tq

        keys = sorted(tq.kv_list()["train"])
        fields = ["uid", "input_ids", "prompts", "response_mask", "rm_scores", "advantages", "extra_fields"]
        data = tq.kv_batch_get(keys=keys, partition_id="train", select_fields=fields)
        rows = {
            name: list(data[name]) if name in ("uid", "extra_fields") else list(data[name].unbind())
            for name in fields
        }
        with open(f"{checkpoint_dir}/rows.pickle", "wb") as file:
            pickle.dump(rows, file)
        trainer.config.algorithm.adv_estimator = ESTIMATORS[global_step % len(ESTIMATORS)]
