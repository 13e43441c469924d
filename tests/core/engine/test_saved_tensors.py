"""Activations that are recomputed give autograd's own gradient, and are not held meanwhile."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from arctic_core.engine.model.saved_tensors import recompute_with, recomputing

VIEWS = {"itself": lambda copy: copy, "a view": lambda copy: copy.view(4, 3).T[1:]}


@pytest.mark.parametrize("changed_in_place", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_a_declared_copy_is_dropped_unless_it_has_changed(view, changed_in_place):
    source = torch.arange(6.0, requires_grad=True)

    def loss():
        copy = recompute_with(lambda: source.detach().repeat(2), source.repeat(2))
        if changed_in_place:
            copy += 1
        return VIEWS[view](copy).sin().sum(), StorageWeakRef(copy.untyped_storage())

    with recomputing():
        found, storage = loss()
    assert storage.expired() != changed_in_place
    torch.testing.assert_close(torch.autograd.grad(found, source), torch.autograd.grad(loss()[0], source))


@pytest.mark.parametrize("cheap", [torch.mul, lambda first, _: torch.nn.functional.silu(first)])
def test_multiplies_and_silus_are_dropped_and_recomputed(cheap):
    sources = [torch.linspace(-2, end, 6, requires_grad=True) for end in (1, 3)]

    def loss():
        activation = cheap(*sources)
        return (activation.sin() + sources[1]).sum(), StorageWeakRef(activation.untyped_storage())

    with recomputing():
        found, storage = loss()
    assert storage.expired()
    torch.testing.assert_close(torch.autograd.grad(found, sources), torch.autograd.grad(loss()[0], sources))
