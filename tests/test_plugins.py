from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from arctic_core import (
    Backend,
    Capabilities,
    ConfigError,
    JobHandles,
    Loss,
    Op,
    PluginError,
    ServerState,
    Transport,
    create_arctic_rl_client,
    hookimpl,
    register_plugin,
)
from tests import reference


class EchoTransport(Transport):
    ops = frozenset(Op)

    async def create_jobs(self):
        limits = Capabilities(vocab_size=10, max_seq_len=10, has_tokenizer=False, shares_prompts=False)
        return ServerState(
            jobs=JobHandles(training=self.config.backend_options["id"]), capabilities=limits, address={}
        )

    async def attach(self, state):
        pass

    async def send(self, request):
        return request

    async def close(self):
        pass


@pytest.fixture
def register():
    with ExitStack() as plugins:

        def add(**hooks):
            plugin = type(
                "Plugin", (SimpleNamespace,), {name: hookimpl(hook) for name, hook in hooks.items()}
            )()
            plugins.callback(register_plugin(plugin))

        yield add


def test_a_plugins_backend_is_chosen_by_name(register):
    register(arctic_rl_backends=lambda self: [Backend("echo", EchoTransport)])
    with create_arctic_rl_client(
        {"model_name": "m", "backend": "echo", "backend_options": {"id": "j1"}}
    ) as client:
        request = client.step(0.5).result()
    assert (request.op, request.job_id, request.body) == (Op.STEP, "j1", {"learning_rate": 0.5})


def test_a_transport_that_lacks_an_op_is_refused_at_registration(register):
    class Partial(EchoTransport):
        ops = frozenset(Op) - {Op.SYNC_WEIGHTS}

    with pytest.raises(PluginError, match="Partial of backend 'echo' lacks: sync_weights"):
        register(arctic_rl_backends=lambda self: [Backend("echo", Partial)])
    with pytest.raises(ConfigError, match="Unknown backend 'echo'"):
        create_arctic_rl_client({"model_name": "m", "backend": "echo"})


def test_a_misspelt_hook_or_a_taken_name_is_refused(register):
    with pytest.raises(PluginError, match="arctic_rl_backend'"):
        register(arctic_rl_backend=lambda self: [])
    with pytest.raises(PluginError, match="the name 'onprem'"):
        register(arctic_rl_backends=lambda self: [Backend("onprem", EchoTransport)])


class SquaredLoss(Loss):
    name = "squared"

    def token_terms(self, inputs):
        return inputs["logprobs"].square(), {}


def test_a_plugins_loss_runs_on_the_backend(register, client):
    register(arctic_rl_losses=lambda self: [SquaredLoss])
    samples = reference.grouped_samples()
    total = sum((row**2).sum() for row in client.fwd_no_grad(samples).result().logprobs)
    result = client.fwd_bwd(samples, "squared").result()
    assert result.loss == pytest.approx(total / result.metrics["num_targets"], rel=1e-5)
