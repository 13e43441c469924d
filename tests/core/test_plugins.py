from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from arctic_core import (
    Backend,
    BackendError,
    Capabilities,
    ConfigError,
    Feature,
    Generation,
    JobHandles,
    Loss,
    Op,
    PluginError,
    Sample,
    Sampler,
    SamplerEngine,
    ServerState,
    Transport,
    UnsupportedError,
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


def with_methods(names, **attributes):
    async def echo(self, job_id, op):
        return job_id, op

    methods = {"send": Transport.send, **dict.fromkeys(names, echo)}
    return type("Partial", (EchoTransport,), methods | attributes)


def test_each_op_reaches_the_method_of_its_name(register):
    register(arctic_rl_backends=lambda self: [Backend("echo", with_methods(Op))])
    with create_arctic_rl_client(
        {"model_name": "m", "backend": "echo", "backend_options": {"id": "j1"}}
    ) as client:
        job_id, op = client.step(0.5).result()
    assert (job_id, op.learning_rate, op.optimizer) == ("j1", 0.5, None)


@pytest.mark.parametrize("lacking", Op)
def test_a_transport_that_lacks_an_op_is_refused_at_registration(lacking, register):
    others = frozenset(Op) - {lacking}
    claims_all = with_methods(others, ops=frozenset(Op))
    own_send = type("Partial", (EchoTransport,), {"ops": others})
    for transport in (claims_all, own_send):
        with pytest.raises(PluginError, match=rf"Partial of backend 'echo' lacks: {lacking}\."):
            register(arctic_rl_backends=lambda self, transport=transport: [Backend("echo", transport)])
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
    """Its replies show one of the weights that it was sent. It keeps them as if on two devices."""

    def __init__(self, config, device):
        super().__init__(config.seed)
        stored = load_file(f"{config.model_name}/model.safetensors")
        self.halves = {name: [half.clone() for half in each.chunk(2, -1)] for name, each in stored.items()}
        self.queue = []

    @property
    def busy(self):
        return bool(self.queue)

    @property
    def weights(self):
        return {name: torch.cat(halves, -1) for name, halves in self.halves.items()}

    def capabilities(self):
        return Capabilities(vocab_size=VOCAB_SIZE, max_seq_len=64, has_tokenizer=False, shares_prompts=False)

    def start(self, sequences, future):
        self.queue.append((sequences, future))

    def tick(self):
        sequences, future = self.queue.pop(0)
        scores = [float(self.weights["lm_head.weight"][row.prompt[-1], -1]) for row in sequences]
        future.set_result([Generation([0], [score], None, "stop", self.weight_version) for score in scores])

    def weight_layout(self):
        return {name: (tuple(tensor.shape), "float32") for name, tensor in self.weights.items()}

    def load_weights(self, pieces):
        weights = self.weights
        for name, first_row, rows in pieces:
            weights[name][first_row : first_row + len(rows)] = rows
        self.halves = {name: list(each.chunk(2, -1)) for name, each in weights.items()}

    def fingerprint(self):
        return 0.0, {}


@pytest.fixture
def parrot(register):
    register(arctic_rl_samplers=lambda self: [Sampler("parrot", Parrot)])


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
        [reference.saved_state(client)["lm_head.weight"][5, -1]],
    )
    with pytest.raises(ConfigError, match="Unknown sampler 'parrot'"):
        make_client(sampler="parrot")


def test_a_sampler_that_raises_fails_its_callers_at_once_and_is_not_used_again(parrot, make_client):
    client = make_client(sampler="parrot")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Parrot, "tick", lambda self: 1 / 0)
        with pytest.raises(BackendError, match="ZeroDivisionError"):
            client.generate([[5]]).result(timeout=30)
    with pytest.raises(BackendError, match="ZeroDivisionError"):
        client.generate([[5]]).result(timeout=30)
    assert reference.train(client, 1).global_step == 1
    assert client.save_checkpoint().result(timeout=30).global_step == 1


def test_a_sampler_speaks_only_for_sampling(parrot, make_client):
    features = make_client(sampler="parrot").capabilities.features
    assert set(Feature) - features == {
        Feature.LORA,
        Feature.IN_FLIGHT_SYNC,
        Feature.PENALTIES,
        Feature.TOP_LOGPROBS,
        Feature.IMAGES,
    }


def test_a_transport_with_its_own_send_reads_a_body_and_answers_with_a_pair(register):
    class Pairs(EchoTransport):
        async def send(self, request):
            ones = np.ones(request.body["batch"].num_targets, np.float32)
            return -ones, 2 * ones if request.body["entropy"] else None

    register(arctic_rl_backends=lambda self: [Backend("echo", Pairs)])
    config = {"model_name": "m", "backend": "echo", "backend_options": {"id": "j1"}}
    with create_arctic_rl_client(config) as client:
        plain, both = (client.fwd_no_grad([Sample([1, 2])], entropy=each).result() for each in (False, True))
    np.testing.assert_equal([plain.entropies, both.logprobs, both.entropies], [None, [[0, -1]], [[0, 2]]])
    with pytest.raises(UnsupportedError, match=r"holds no models \['teacher'\]"):
        create_arctic_rl_client(config | {"models": {"teacher": {}}})
