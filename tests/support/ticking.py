"""Drives a sampler tick by tick, as the runner does."""

from concurrent.futures import Future

import torch

from arctic_core import ArcticRLClientConfig, SamplingParams
from arctic_core.api.sampler_engine import WeightPiece
from arctic_core.api.sampling_params import sequence_requests
from arctic_core.engine.sampler import Sampler


def new_sampler(folder, **settings):
    config = ArcticRLClientConfig(**{"model_name": folder, "dtype": "float32", "max_seq_len": 128} | settings)
    return Sampler(config, torch.device("cpu"))


def submit(sampler, prompts, **params):
    sampling = SamplingParams(**{"ignore_eos": True, "seed": 0} | params)
    sampler.submit(sequence_requests(prompts, sampling, sampler.capabilities()), future := Future())
    return future


def run(sampler, after_tick=lambda: None):
    """Until it is idle. Returns the number of ticks."""
    for count in range(5000):
        if not sampler.busy:
            return count
        sampler.tick()
        after_tick()
    raise AssertionError("The sampler makes no progress.")


def generate(sampler, prompts, **params):
    future = submit(sampler, prompts, **params)
    run(sampler)
    return future.result(0)


def sync(sampler, model, version):
    weights = {name: model.state_dict()[name] for name in sampler.weight_layout()}
    pieces = [WeightPiece(name, 0, tensor) for name, tensor in weights.items()]
    sampler.sync({name: tensor.shape for name, tensor in weights.items()}, pieces, version)
