"""A model whose weights are read only as far as they are needed."""

import pytest
import torch

from arctic_core import ArcticRLClientConfig
from arctic_core.engine.loading import pretrained
from arctic_core.engine.loading.deferred import Deferred
from arctic_core.engine.model.precision import named_tensors, names_to_round
from tests.support import published_models as published


def values(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


@pytest.mark.parametrize("family", published.FAMILIES)
def test_it_has_the_values_types_and_ties_of_an_ordinary_load(family, tmp_path):
    published.publish(tmp_path, family, "bf16 sharded")
    config = ArcticRLClientConfig(model_name=tmp_path)
    deferred, whole = (pretrained.load_module(config, torch.float32, deferred=each) for each in (True, False))
    assert all(isinstance(weight, Deferred) for weight in deferred.parameters())
    found, expected = named_tensors(deferred), named_tensors(whole)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(values(found[name]), tensor.detach(), rtol=0, atol=0)
        for rows in (slice(1, 3), slice(len(tensor), None)) if tensor.ndim else ():
            assert torch.equal(values(found[name][rows]), tensor[rows]), name

    narrow = named_tensors(pretrained.load_module(config, torch.bfloat16))
    assert names_to_round(whole, torch.bfloat16) == {
        name for name in narrow if narrow[name].dtype == torch.bfloat16
    }


def test_only_the_experts_that_are_asked_for_are_read():
    read = []

    def expert(number):
        def load():
            read.append(number)
            return torch.full((2, 3), number, dtype=torch.bfloat16)

        return Deferred.of(torch.empty(2, 3, dtype=torch.bfloat16, device="meta"), load).float()

    halves = [torch.stack([expert(first + number) for number in range(8)]) for first in (0, 10)]
    fused = torch.cat(halves, 1).transpose(1, 2).contiguous()
    assert not read
    assert values(fused[2:][:2]).sum((1, 2)).tolist() == [6 * 14, 6 * 16]
    assert sorted(read) == [2, 3, 12, 13]


def test_a_change_through_a_view_is_kept_and_leaves_the_file_alone():
    stored = torch.ones(4, 2)
    tensor = Deferred.of(stored.to("meta"), lambda: stored)
    tensor[1:3].t().mul_(5)
    assert values(tensor[:2]).tolist() == [[1, 1], [5, 5]]
    assert stored.sum() == 8
