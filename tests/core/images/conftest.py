import pytest
import torch


@pytest.fixture
def encoded_patches():
    """The size of each input to a vision tower while the test runs, one entry to a call."""
    sizes = []

    def count(module, inputs):
        if type(module).__name__.endswith(("PatchEmbed", "VisionEmbeddings")):
            sizes.append(len(inputs[0]) if inputs else None)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield sizes
