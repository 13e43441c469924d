import importlib.util


def pytest_collection_modifyitems(config, items):
    """Under `make test-vllm`, which selects these alone, a missing vLLM leaves no test and so fails."""
    if not importlib.util.find_spec("vllm"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("vllm")])
        items[:] = [item for item in items if not item.get_closest_marker("vllm")]
