import dataclasses
import math

import numpy as np
import pytest
import torch

from arctic_core import CrossEntropyLoss, InputError, Loss, LossError, LossResult, PPOLoss, Sample, StateError
from arctic_core.api.results import combine_losses
from tests.support import reference
from tests.support.tiny_models import EOS

AGGREGATIONS = {
    "token-mean": lambda rows: torch.cat(rows).mean(),
    "token-sum": lambda rows: torch.cat(rows).sum(),
    "seq-mean-token-mean": lambda rows: torch.stack([row.mean() for row in rows]).mean(),
    "seq-mean-token-sum": lambda rows: torch.stack([row.sum() for row in rows]).mean(),
}
FULL_PPO = PPOLoss(clip_low=0.1, clip_high=0.3, dual_clip=2.0, kl_coef=0.2, entropy_coef=0.05)


def textbook_ppo(model, sample):
    """FULL_PPO for one row's unmasked tokens, written as in the papers."""
    logprobs = reference.logprobs(model, sample.token_ids)
    advantage, ratio = torch.tensor(sample.advantages), (logprobs - torch.tensor(sample.old_logprobs)).exp()
    objective = torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.3) * advantage)
    objective = torch.where(advantage < 0, torch.maximum(objective, 2.0 * advantage), objective)
    to_reference = torch.tensor(sample.ref_logprobs) - logprobs
    kl = (to_reference.exp() - to_reference - 1).clamp(max=10)
    terms = -objective * torch.tensor(sample.importance_weights) + 0.2 * kl
    return terms - 0.05 * reference.entropies(model, sample.token_ids)


def textbook_cross_entropy(model, sample):
    return -reference.logprobs(model, sample.token_ids)


def weighted_samples():
    rng = np.random.default_rng(5)
    return [
        dataclasses.replace(
            row, importance_weights=rng.uniform(0, 2, len(row)), weights=rng.uniform(0, 2, len(row))
        )
        for row in reference.grouped_samples(prompt_lengths=(12,))
    ]


def test_each_token_is_trained_on_its_own_logprob(client, tiny_model):
    model = reference.load(tiny_model())
    rows = [sample.token_ids for sample in reference.grouped_samples(reply_lengths=(1, 4))]
    for chosen, row in enumerate(rows):
        expected = reference.logprobs(model, row).detach().numpy()
        for position in range(1, len(row)):
            samples = [
                Sample(other, np.arange(len(other)) == (position if index == chosen else -1))
                for index, other in enumerate(rows)
            ]
            assert client.fwd_bwd(samples, "cross_entropy").result().loss == pytest.approx(
                -expected[position], abs=1e-5
            )


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize(
    ("loss", "textbook"), [(FULL_PPO, textbook_ppo), (CrossEntropyLoss(), textbook_cross_entropy)]
)
def test_the_gradient_is_the_same_for_any_micro_batches(
    loss, textbook, aggregation, make_client, tiny_model, embedded_tokens
):
    model, samples = reference.load(tiny_model()), weighted_samples()
    rows = [
        (textbook(model, row) * torch.tensor(row.weights))[torch.tensor(row.loss_mask)] for row in samples
    ]
    expected_loss = AGGREGATIONS[aggregation](rows)
    expected = reference.gradient_of(expected_loss, model)
    splits = set()
    for budget in (1000, 52, 1):
        client = make_client(sampling_gpus=0, max_tokens_per_micro_batch=budget)
        embedded_tokens.clear()
        result = client.fwd_bwd(samples, loss.replace(aggregation=aggregation)).result()
        splits.add(tuple(embedded_tokens))
        assert result.loss == pytest.approx(expected_loss.item(), rel=1e-4)
        reference.assert_same_gradient(reference.take_gradient(client), expected)
    assert len(splits) == 3, "the budgets must give three different splits"


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_the_gradient_is_the_same_on_any_number_of_ranks(aggregation, tiny_model, make_client):
    """Each simulated rank is a trainer of its own that gets a slice of the lowered batch; they are summed."""
    from arctic_core import Batch
    from arctic_core.engine.trainer import Trainer

    client, samples = make_client(), reference.grouped_samples()
    loss = PPOLoss(aggregation=aggregation, kl_coef=0.1)
    client.fwd_bwd(samples, loss)
    one_rank = reference.take_gradient(client)

    whole = loss.batch(samples)
    ends = np.cumsum([0] + [sample.loss_mask.sum() for sample in samples])
    total = {name: torch.zeros_like(tensor) for name, tensor in one_rank.items()}
    for first, last in ((0, 1), (1, 1), (1, 4), (4, 6)):
        fields = {name: values[ends[first] : ends[last]] for name, values in whole.fields.items()}
        rank = Trainer(client.config, torch.device("cpu"))
        rank.forward_backward(Batch.of(samples[first:last], fields), loss, 1.0)
        for name, weight in rank.model.module.named_parameters():
            total[name] += 0 if weight.grad is None else weight.grad
    reference.assert_same_gradient(total, one_rank, tolerance=1e-5)


def test_old_logprobs_drive_clipping_and_are_required(client):
    samples = reference.grouped_samples()
    current = client.fwd_no_grad(samples).result().logprobs
    for offset, clipped in ((0, False), (1, True), (-1, True)):
        shifted = [
            dataclasses.replace(row, old_logprobs=own + offset)
            for row, own in zip(samples, current, strict=True)
        ]
        metrics = client.fwd_bwd(shifted).result().metrics
        assert (metrics["clip_fraction"] > 0.2) == clipped
        assert metrics["ratio"] == pytest.approx(math.exp(-offset), rel=1e-4)
    with pytest.raises(InputError, match=r"needs old_logprobs, and samples\[1\] has none"):
        client.fwd_bwd([samples[0], dataclasses.replace(samples[1], old_logprobs=None)])
    with pytest.raises(InputError, match="needs ref_logprobs"):
        client.fwd_bwd([dataclasses.replace(samples[1], ref_logprobs=None)], PPOLoss(kl_coef=0.1))


@pytest.mark.parametrize("architecture", ["gpt2", "gptj"])
def test_a_pad_id_equal_to_eos_hides_nothing(architecture, tiny_model, make_client):
    samples = [Sample([5, EOS, 6, 7, EOS], [0, 0, 0, 1, 1]), Sample([EOS, 8, EOS], [0, 0, 1])]
    model = reference.load(tiny_model(architecture, pad_token_id=2))
    expected = reference.gradient_of(reference.cross_entropy(model, samples), model)
    client = make_client(tiny_model(architecture, pad_token_id=EOS))
    client.fwd_bwd(samples, "cross_entropy")
    reference.assert_same_gradient(reference.take_gradient(client), expected)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_values_under_the_mask_change_nothing(poison, client):
    clean = weighted_samples()
    names = ("advantages", "old_logprobs", "ref_logprobs", "importance_weights", "weights")
    dirty = [
        dataclasses.replace(
            row, **{name: np.where(row.loss_mask, getattr(row, name), poison) for name in names}
        )
        for row in clean
    ]
    expected = client.fwd_bwd(clean, FULL_PPO).result(), reference.take_gradient(client)
    assert client.fwd_bwd(dirty, FULL_PPO).result() == expected[0]
    reference.assert_same_state(reference.take_gradient(client), expected[1])


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_empty_rows_add_nothing(aggregation, client):
    samples, loss = reference.grouped_samples(), PPOLoss(aggregation=aggregation)
    empty = [reference.make_sample(np.random.default_rng(0), prompt, []) for prompt in ([4, 5, 6], [4], [])]
    expected = client.fwd_bwd(samples, loss).result().loss, reference.take_gradient(client)
    assert client.fwd_bwd([empty[0], *samples, *empty], loss).result().loss == expected[0]
    reference.assert_same_state(reference.take_gradient(client), expected[1])

    assert client.fwd_bwd(empty, loss).result().loss == client.fwd_bwd([], loss).result().loss == 0
    step = client.step().result()
    assert (step.grad_norm, step.skipped) == (0, False)
    assert [row.tolist() for row in client.fwd_no_grad(empty).result().logprobs] == [[0, 0, 0], [0], []]


def test_an_empty_batch_can_be_the_first(client):
    client.fwd_bwd([])
    assert client.step().result().grad_norm == 0


def test_a_loss_function_gives_the_direct_gradient(client, tiny_model):
    def preference(samples, logprobs):
        totals = torch.stack(
            [row[torch.tensor(own.loss_mask)].mean() for own, row in zip(samples, logprobs, strict=True)]
        )
        margin = totals[0::2] - totals[1::2]
        return -torch.nn.functional.logsigmoid(margin).mean(), {"margin": margin.mean()}

    model, samples = reference.load(tiny_model()), reference.grouped_samples()
    loss, metrics = preference(samples, [reference.logprobs(model, row.token_ids, 0.7) for row in samples])
    result = client.fwd_bwd(samples, preference, temperature=0.7).result()
    assert result.loss == pytest.approx(loss.item(), abs=1e-5)
    assert result.metrics == {"margin": pytest.approx(metrics["margin"].item(), abs=1e-5)}
    reference.assert_same_gradient(reference.take_gradient(client), reference.gradient_of(loss, model))


ROW, REPLY_MASK, REAL = [5, 6, 7, 8, 9, 10], [0, 0, 0, 1, 1, 1], [0, -3.0, -4, -5, -4, -3]
PADDED = [0, 0, 0, -5.0, -4, -3]


def k2_to_both(samples, logprobs):
    gaps = [
        (row - given)[own.loss_mask]
        for own, row in zip(samples, logprobs, strict=True)
        for given in (own.old_logprobs, own.ref_logprobs)
    ]
    return torch.cat(gaps).square().sum()


@pytest.mark.parametrize("loss", [PPOLoss(kl_coef=0.1), k2_to_both])
@pytest.mark.parametrize("name", ["old_logprobs", "ref_logprobs"])
@pytest.mark.parametrize(
    ("mask", "values"), [(None, PADDED), ([0, 1, 1, 1, 1, 1], PADDED), (REPLY_MASK, [0] * 6)]
)
def test_training_on_padding_in_place_of_logprobs_is_refused(loss, name, mask, values, client):
    good = Sample(ROW, mask, [1] * 6, REAL, REAL)
    with pytest.raises(InputError, match=rf"samples\[1\].*{name}.*padding.*loss_mask"):
        client.fwd_bwd([good, dataclasses.replace(good, **{name: values})], loss).result()
    with pytest.raises(StateError):
        client.step().result()


def test_padding_without_weight_and_a_certain_token_are_accepted(client, tiny_model):
    old = [0, 0, 0, -5.0, 0, -3]
    model = reference.load(tiny_model())
    ratio = (reference.logprobs(model, ROW) - torch.tensor(old))[3:].exp()
    expected = reference.gradient_of(-ratio.clamp(max=1.2).sum(), model)
    for selection in ({"loss_mask": REPLY_MASK}, {"weights": REPLY_MASK}):
        sample = Sample(ROW, advantages=[1] * 6, old_logprobs=old, **selection)
        client.fwd_bwd([sample], PPOLoss(aggregation="token-sum"))
        reference.assert_same_gradient(reference.take_gradient(client), expected)


def test_the_clients_own_zero_logprobs_are_never_taken_for_padding(client):
    (reply,) = client.generate([[5]], {"temperature": 1e-3, "max_tokens": 4, "ignore_eos": True}).result()
    row = [5, *reply.token_ids]
    (scored,) = client.fwd_no_grad([Sample(row)], temperature=1e-3).result().logprobs
    for old in ([0, *reply.logprobs], scored):
        assert not np.any(old)
        result = client.fwd_bwd([Sample(row, None, [1] * 5, old)], temperature=1e-3).result()
        assert result.metrics["ratio"] == 1


def test_a_loss_function_can_mix_a_samples_arrays_with_tensors(client, tiny_model):
    def mixed(samples, logprobs):
        (own,), (row,) = samples, logprobs
        terms = own.advantages * (row - own.old_logprobs).exp() + (own.ref_logprobs - row) ** 2
        assert isinstance(own.advantages, np.ndarray)
        assert torch.cat([own.token_ids]).equal(torch.tensor(own.token_ids))
        return torch.where(own.loss_mask, terms, 0).sum() / own.loss_mask.sum()

    model, sample = reference.load(tiny_model()), Sample(ROW, REPLY_MASK, [2] * 6, PADDED, REAL)
    gap = (reference.logprobs(model, ROW) - torch.tensor(REAL))[3:]
    client.fwd_bwd([sample], mixed)
    expected = reference.gradient_of((2 * gap.exp() + gap**2).mean(), model)
    reference.assert_same_gradient(reference.take_gradient(client), expected)


def own_loss(terms=lambda logprobs: (-logprobs, {}), **fields):
    members = {name: property(lambda _, names=names: names) for name, names in fields.items()}
    members["token_terms"] = lambda _, inputs: terms(inputs["logprobs"])
    return type("Own", (Loss,), {"name": "own", "__module__": __name__, **members})()


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (own_loss(required_fields=("returns",)), InputError, "needs returns, .* Set it with columns="),
        (own_loss(batch_fields=("ref_logprobs", "weights")), InputError, "needs ref_logprobs"),
        (own_loss(lambda logprobs: (-logprobs.mean(), {})), LossError, "one term per token"),
        (own_loss(lambda logprobs: (-logprobs, {"num_targets": logprobs})), LossError, "Rename"),
    ],
)
def test_a_loss_class_that_breaks_the_contract_is_refused(loss, error, message, client):
    with pytest.raises(error, match=message):
        client.fwd_bwd([Sample(ROW)], loss).result()


def test_a_loss_classes_metrics_are_the_same_in_any_number_of_parts(client):
    loss = own_loss(lambda values: (-values, {"num_unlikely": values < -4, "mean": values.mean()}))
    samples = reference.grouped_samples()
    whole, batch = client.fwd_bwd(samples, loss).result(), loss.batch(samples)
    rows = client.fwd_no_grad(samples).result().logprobs
    logprobs, results = torch.tensor(np.concatenate(rows)[batch.loss_mask]), []
    for part, targets in batch.divide(2):
        inputs = {"logprobs": logprobs[targets], "weights": torch.tensor(part.fields["weights"])}
        shares = {name: float(share) for name, share in loss.totals(inputs, len(targets))[1].items()}
        results.append(LossResult(shares.pop("loss"), shares | {"num_targets": len(targets)}))
    expected = {"num_unlikely": (logprobs < -4).float().mean().item(), "mean": logprobs.mean().item()}
    for result in (whole, combine_losses(results)):
        assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
        assert result.metrics["num_targets"] == len(logprobs)
