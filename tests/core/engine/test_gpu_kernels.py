"""A compiled kernel is kept only if it matches the plain ones, forwards and backwards."""

import pytest
import torch

from arctic_core import ArcticRLClientConfig
from arctic_core.engine import gpu_kernels
from arctic_core.engine.model.tree_attention import TreeAttention
from arctic_core.engine.trainer import Trainer


class Right(TreeAttention):
    pass


class LosesTheKeysGradient(TreeAttention):
    def attend(self, query, key, *rest):
        return super().attend(query, key.detach() + 0 * key, *rest)


class FailsGoingBack(TreeAttention):
    def attend(self, *arguments):
        def fail(_):
            raise RuntimeError("no kernel")

        output = super().attend(*arguments)
        output.register_hook(fail)
        return output


@pytest.mark.parametrize(
    ("kernel", "warning"),
    [
        (Right, None),
        (LosesTheKeysGradient, "does not reproduce"),
        (FailsGoingBack, "raises RuntimeError: no kernel"),
    ],
)
def test_a_kernel_that_differs_or_raises_is_dropped_with_a_warning(
    kernel, warning, tiny_model, monkeypatch, caplog
):
    undone = []
    monkeypatch.setattr(gpu_kernels, "FlexTreeAttention", kernel)
    monkeypatch.setattr(gpu_kernels, "compile_layers", lambda module: lambda: undone.append(module))
    trainer = Trainer(ArcticRLClientConfig(model_name=tiny_model()), torch.device("cpu"))
    gpu_kernels.choose_gpu_kernels(trainer.model, trainer.shards, for_sampling=False)
    assert trainer.model.tree_attention is (TreeAttention if warning else kernel)
    assert f"without FlexAttention, because that {warning}" in caplog.text if warning else not caplog.text
    assert not undone
    assert all(weight.grad is None for weight in trainer.model.module.parameters())
