"""`Batch.divide`, against a count of distinct prefixes and a search of every division."""

from itertools import product

import numpy as np
import pytest

from arctic_core import Batch, Sample


def tokens(rng, low, high=None):
    return rng.integers(0, 1 << 30, rng.integers(low, (high or low) + 1)).tolist()


def groups(rng, num_groups, size, prompt, reply, system=()):
    prompts = [[*system, *tokens(rng, *prompt)] for _ in range(num_groups)]
    return [[each + tokens(rng, *reply) for _ in range(size)] for each in prompts]


def random_tree(rng, num_rows):
    """Each row branches off an earlier one, or repeats it, continues it, or stops short of its end."""
    rows = [tokens(rng, 2, 40)]
    while len(rows) < num_rows:
        earlier = rows[rng.integers(len(rows))]
        kept = rng.choice([0, rng.integers(len(earlier)), len(earlier)])
        rows.append(earlier[:kept] + tokens(rng, max(0, 2 - kept), rng.choice([2, 40])))
    return rows


def num_prefixes(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def divided(rows, count):
    parts = Batch.of([Sample(row) for row in rows]).divide(count)
    return [[row.tolist() for row in part.rows(part.token_ids)] for part, _ in parts]


def loads(rows, count):
    return [num_prefixes(share) for share in divided(rows, count)]


def least_possible(rows, count):
    choices = list(product((False, True), repeat=len(rows)))
    sizes = [num_prefixes([row for row, taken in zip(rows, each, strict=True) if taken]) for each in choices]
    best = sizes
    for _ in range(count - 1):
        best = [
            min(max(sizes[own], best[whole ^ own]) for own in range(whole + 1) if own & whole == own)
            for whole in range(len(sizes))
        ]
    return best[-1]


@pytest.mark.parametrize("seed", range(30))
def test_each_target_is_in_one_part_with_its_row_and_its_fields(seed):
    rng = np.random.default_rng(seed)
    rows, count = random_tree(rng, rng.integers(1, 40)), rng.integers(1, 12)
    samples = [Sample(row, [0, *(rng.random(len(row) - 1) < rng.choice([0, 0.5, 1]))]) for row in rows]
    batch = Batch.of(samples, {"number": np.arange(Batch.of(samples).num_targets)})

    def contexts(of):
        pairs = zip(of.rows(of.token_ids), of.rows(of.loss_mask), strict=True)
        return [(row.tolist(), position) for row, mask in pairs for position in np.flatnonzero(mask)]

    parts, expected = batch.divide(count), contexts(batch)
    assert len(parts) == count
    assert sorted(np.concatenate([targets for _, targets in parts])) == list(range(batch.num_targets))
    for part, targets in parts:
        assert contexts(part) == [expected[target] for target in targets]
        assert part.fields["number"].tolist() == targets.tolist()


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_busiest_worker_is_near_the_least_possible(count):
    rng = np.random.default_rng(count)
    trees = [random_tree(rng, 7) for _ in range(60)]
    ratios = [max(loads(rows, count)) / least_possible(rows, count) for rows in trees]
    assert max(ratios) <= 1.15
    assert np.mean(ratios) <= 1.01


@pytest.mark.parametrize("seed", range(20))
def test_no_worker_is_over_an_even_share_by_more_than_a_row(seed):
    rng = np.random.default_rng(seed)
    rows, count = random_tree(rng, rng.integers(20, 200)), rng.integers(2, 17)
    assert max(loads(rows, count)) <= num_prefixes(rows) / count + max(map(len, rows))


def test_one_large_group_is_spread_evenly():
    (rows,) = groups(np.random.default_rng(0), 1, 64, (200,), (30,))
    assert loads(rows, 8) == [200 + 8 * 30] * 8


@pytest.mark.parametrize("system", [0, 1, 300])
@pytest.mark.parametrize("count", [2, 4, 8])
def test_groups_that_divide_evenly_stay_whole(system, count):
    rng = np.random.default_rng(0)
    made = groups(rng, 16, 4, (20,), (10,), tokens(rng, system))
    assert loads([row for group in made for row in group], count) == [system + 16 // count * 60] * count


@pytest.mark.parametrize("seed", range(30))
def test_a_group_is_parted_only_to_do_better_than_whole_groups(seed):
    rng = np.random.default_rng(seed)
    made, count = groups(rng, rng.integers(1, 20), 4, (5, 100), (1, 20)), rng.integers(2, 9)
    whole = [0] * count
    for size in sorted(map(num_prefixes, made), reverse=True):
        whole[whole.index(min(whole))] += size
    found = loads([row for group in made for row in group], count)
    assert max(found) < max(whole) or sorted(found) == sorted(whole)


def test_only_the_group_that_is_too_large_is_parted_and_no_further_than_it_must_be():
    rng = np.random.default_rng(0)
    made = groups(rng, 1, 16, (100,), (25,)) + groups(rng, 6, 4, (60,), (10,))
    assert loads([row for group in made for row in group], 4) == [300] * 4


def test_a_conversation_of_many_turns_is_a_deep_tree():
    rng = np.random.default_rng(0)
    history = tokens(rng, 1500)
    rows = [history[:turn] + tokens(rng, 3) for turn in range(1, 1500)]
    batch = Batch.of([Sample(row) for row in rows])
    assert max(part.num_unique_tokens for part, _ in batch.divide(4)) <= batch.num_unique_tokens / 4 + 1502
