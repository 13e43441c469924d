"""How the sampler's settings travel to our server and to Cortex Training."""

import pytest

from arctic_core import ArcticRLClientConfig, ConfigError
from arctic_core.server.job_config import JobSpec, plan_engines
from arctic_core.server.options import ServerOptions
from arctic_core.transports.http.job.job_spec import ModelFacts, job_body

SPREAD = {"sampling_gpus": 4, "sampling_tp_size": 2, "sampler_options": {"gpu_memory_utilization": 0.6}}


def served(body, **options):
    (plan,) = plan_engines("job", JobSpec.parse(body), ServerOptions(None, **options))
    return plan.config.sampler, plan.config.sampling_tp_size, plan.config.sampler_options


def test_a_jobs_options_override_the_servers():
    def body(**settings):
        return job_body(ArcticRLClientConfig(model_name="org/m", url="http://127.0.0.1:9", **settings), None)

    own = {"sampler": "vllm", "sampler_options": {"gpu_memory_utilization": 0.9, "enforce_eager": True}}
    assert served(body()) == ("auto", 1, {})
    assert served(body(), **own) == ("vllm", 1, own["sampler_options"])
    assert served(body(**SPREAD), **own) == (
        "vllm",
        2,
        {"gpu_memory_utilization": 0.6, "enforce_eager": True},
    )
    with pytest.raises(ConfigError, match="runs on one device"):
        served(body(**SPREAD), sampler="arctic")
    for sent in ({"sampler": "other"}, {"sampler_options": {"worker_cls": "x"}}, {"sampler_options": [1]}):
        with pytest.raises(ConfigError, match="sampler"):
            served(body() | {"arctic_config": sent})


def test_cortex_gets_them_under_vllms_names(tiny_model):
    config = ArcticRLClientConfig(model_name=tiny_model(), backend="cortex", **SPREAD)
    body = job_body(config, ModelFacts.read(config))
    block = body["sub_job_configs"][0]["inference_config"]
    assert (block["n_gpus"], block["vllm_config"]["tensor_parallel_size"]) == (4, 2)
    assert served(body, sampler="vllm", models=(tiny_model(),)) == ("vllm", 2, SPREAD["sampler_options"])
    clashing = config.replace(cortex={"vllm_config": {"tensor_parallel_size": 4}})
    with pytest.raises(ConfigError, match="tensor_parallel_size contradicts"):
        job_body(clashing, ModelFacts.read(config))
