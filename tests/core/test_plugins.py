from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from arctic_core import (
    Backend,
    Capabilities,
    ConfigError,
    Generation,
    JobHandles,
    Loss,
    Op,
    PluginError,
    Sampler,
    SamplerEngine,
    ServerState,
    Transport,
    create_arctic_rl_client,
    hookimpl,
    register_plugin,
)
from tests.support import reference
from tests.support.tiny_models import VOCAB_SIZE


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


class Parrot(SamplerEngine):
    """Its replies show one of the weights that it was sent."""

    busy = False

    def __init__(self, config, device):
        super().__init__(config.seed)
        self.weights = load_file(f"{config.model_name}/model.safetensors")

    def capabilities(self):
        return Capabilities(vocab_size=VOCAB_SIZE, max_seq_len=64, has_tokenizer=False, shares_prompts=False)

    def start(self, sequences, future):
        scores = [float(self.weights["lm_head.weight"][row.prompt[-1], 0]) for row in sequences]
        future.set_result([Generation([0], [score], None, "stop", self.weight_version) for score in scores])

    def tick(self):
        raise AssertionError("it is never busy")

    def weight_layout(self):
        return {name: (tuple(tensor.shape), "float32") for name, tensor in self.weights.items()}

    def load_weights(self, pieces):
        for name, first_row, rows in pieces:
            self.weights[name][first_row : first_row + len(rows)] = rows

    def fingerprint(self):
        return 0.0, {}


def test_a_plugin_brings_its_own_sampler(make_client):
    class Plugin:
        @hookimpl
        def arctic_rl_samplers(self):
            return [Sampler("parrot", Parrot)]

    remove = register_plugin(Plugin())
    try:
        client = make_client(sampler="parrot")
    finally:
        remove()
    reference.train(client, 1)
    client.sync_weights()
    (reply,) = client.generate([[5]]).result()
    assert (reply.weight_version, reply.logprobs) == (
        1,
        [reference.saved_state(client)["lm_head.weight"][5, 0]],
    )
    with pytest.raises(ConfigError, match="Unknown sampler 'parrot'"):
        make_client(sampler="parrot")
