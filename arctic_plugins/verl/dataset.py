"""The task's problems as verl's `data.custom_cls`."""

import datasets
import numpy as np
from verl.utils.dataset.rl_dataset import RLHFDataset

from arctic_plugins.tasks import Task, load_problems

DATA_SOURCE = "problems"


class ProblemDataset(RLHFDataset):
    """Each entry of `data.train_files` and `data.val_files` is a source for `load_problems`."""

    def _download(self, use_origin_parquet: bool = False) -> None:
        """`load_problems` fetches what it needs."""

    def _read_files_and_tokenize(self) -> None:
        task = Task.of(self.config.get("task"))
        problems = [problem for source in self.data_files for problem in load_problems(source, task)]
        order = np.arange(len(problems))
        if 0 < self.max_samples < len(problems):
            order = np.random.default_rng(self.seed).permutation(order) if self.shuffle else order
            order = order[: self.max_samples]
        rows = [
            {
                self.prompt_key: problems[index].messages,
                "data_source": DATA_SOURCE,
                "reward_model": {"style": "rule", "ground_truth": problems[index].answer},
                "extra_info": {
                    "index": index,
                    "question": problems[index].question,
                    "arctic_reward": task.reward or "",
                },
            }
            for index in order.tolist()
        ]
        self.dataframe = self.maybe_filter_out_long_prompts(datasets.Dataset.from_list(rows))
