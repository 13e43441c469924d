import gc
import json
import os
import shutil
import site
import subprocess
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from tests.support.site import sitecustomize

pytest_plugins = ["tests.support.environments"]

# Before anything imports Ray: keep it on loopback, off the cloud metadata addresses (which it asks unless
# this file exists), and away from any cluster of the developer's.
SCRATCH_HOME = Path(tempfile.mkdtemp(prefix="arctic-home-"))
(SCRATCH_HOME / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
for name in [name for name in os.environ if name.startswith(("CORTEX_", "SNOWFLAKE_", "TINKER_", "ARCTIC_"))]:
    del os.environ[name]  # no test may reach a real account
os.environ.update(
    PYTHONUSERBASE=site.getuserbase(),
    HOME=str(SCRATCH_HOME),
    SNOWFLAKE_HOME=str(SCRATCH_HOME),
    RAY_ADDRESS="local",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_worker_niceness="0",  # at Ray's 15, workers starve beside another suite
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    TINKER_TELEMETRY="0",
    WANDB_MODE="disabled",
    DO_NOT_TRACK="1",
    CORTEX_TRAINING_DISABLE_TELEMETRY="1",
)

# Other programs on this machine must not find our clusters, by Ray's folder or by its process scan. The
# folder is in /tmp because Ray's sockets lie 70 characters below it, and a socket's path may have only 103.
RAY_FOLDER = os.environ["RAY_TMPDIR"] = tempfile.mkdtemp(prefix="arctic-", dir="/tmp")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), sitecustomize.FOLDER]))


def pytest_configure(config):
    # transformers' processors hand torch's tensors to numpy in a way that it has deprecated.
    config.addinivalue_line("filterwarnings", "ignore:__array__ implementation:DeprecationWarning")


def pytest_collection_finish():
    """The engine collects garbage when it sleeps or closes, which would walk all the libraries each time."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    for folder in (SCRATCH_HOME, RAY_FOLDER):
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Builds a tiny random model, once for each set of arguments, and returns its folder."""
    from tests.support.tiny_models import save_tiny_model

    built = {}

    def build(architecture="llama", **changes):
        key = repr((architecture, changes))
        if key not in built:
            built[key] = save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **changes)
        return built[key]

    return build


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """The same for a vision-language model with its processor, which needs the vision extra."""
    from tests.support.tiny_vlms import save_tiny_vlm

    return cache(lambda family="qwen2_5_vl": save_tiny_vlm(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def make_client(tiny_model, tmp_path):
    from arctic_core import create_arctic_rl_client

    with ExitStack() as clients:

        def make(model=None, **settings):
            defaults = {
                "model_name": model or tiny_model(),
                "dtype": "float32",
                "checkpoint_path": tmp_path / "checkpoints",
                # With beta1 = 0 and no clipping, Adam's first moment is the last gradient.
                "optimizer": {"lr": 1e-2, "betas": (0.0, 0.999), "max_grad_norm": None},
            }
            return clients.enter_context(create_arctic_rl_client(defaults | settings))

        yield make


@pytest.fixture
def client(make_client):
    return make_client()


@pytest.fixture
def embedded_tokens():
    """The size of each input to an embedding table while the test runs."""
    import torch

    sizes = []

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            sizes.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield sizes


@pytest.fixture(scope="session")
def own_server(tmp_path_factory):
    from tests.support.servers import serving

    with serving(tmp_path_factory.mktemp("own")) as server:
        yield server


@pytest.fixture(scope="session")
def cortex_server(tmp_path_factory):
    from tests.support.servers import serving

    with serving(tmp_path_factory.mktemp("cortex"), cortex_only=True) as server:
        yield server


@pytest.fixture(params=["own", "cortex"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def quick_polls(monkeypatch):
    """Ten polls a second would make tests of tiny models mostly waiting."""
    monkeypatch.setattr("arctic_core.transports.http.job.polling.MIN_INTERVAL_S", 0.003)
    monkeypatch.setattr("arctic_core.transports.http.connection.rest.FIRST_BACKOFF_S", 0.002)
    monkeypatch.setattr("arctic_core.transports.http.job.ownership.SEARCH_S", 0)
    monkeypatch.setattr("arctic_core.transports.http.job.ownership.SEARCH_INTERVAL_S", 0.05)


@pytest.fixture
def peer(tmp_path):
    """Runs a script of `support/peers` among the peers' packages, and returns what it prints as JSON."""
    root = Path(__file__).parents[1]
    python = root / ".venv-peers" / "bin" / "python"
    assert python.exists(), "Run `make peers` first."

    def run(script, *arguments):
        command = [python, root / "tests" / "support" / "peers" / script, *map(str, arguments)]
        # Our `arctic_platform` must not hide theirs.
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        printed = subprocess.check_output(command, cwd=tmp_path, text=True, env=variables)
        return json.loads(printed.splitlines()[-1])

    return run
