"""How workers are dealt onto GPUs."""

import pytest

from arctic_core import ArcticRLClientConfig, ConfigError, Role
from arctic_core.transports.ray.cluster import usable_cores
from arctic_core.transports.ray.placement import check_replicas_fit, place

pytestmark = pytest.mark.ends


def placed(gpus, free=None, **settings):
    config = ArcticRLClientConfig(model_name="m", **settings)
    return place(config, config.roles, {"GPU": gpus, "CPU": 4}, {"GPU": gpus if free is None else free})


@pytest.mark.parametrize(
    ("gpus", "colocate", "training", "sampling"),
    [
        (8, None, [(0, 1), (1, 1), (2, 1)], [(3, 1), (4, 1)]),
        (8, True, [(0, 0.5), (1, 0.5), (2, 1)], [(0, 0.5), (1, 0.5)]),
        (4, None, [(0, 0.5), (1, 1), (2, 1)], [(3, 1), (0, 0.5)]),
    ],
)
def test_roles_share_gpus_only_if_asked_to_or_short_of_them(gpus, colocate, training, sampling):
    slots = placed(gpus, training_gpus=3, sampling_gpus=2, colocate=colocate).slots
    assert slots == {Role.TRAINING: training, Role.SAMPLING: sampling}


def test_too_many_workers_are_refused_with_what_is_available():
    with pytest.raises(ConfigError, match="needs 3 GPUs, and 2 of Ray's 8 are free"):
        placed(8, free=2, training_gpus=3)
    with pytest.raises(ConfigError, match=r"needs 5 GPUs.*colocate=True"):
        placed(4, training_gpus=3, sampling_gpus=2, colocate=False)
    with pytest.raises(ConfigError, match="no GPU and 4 CPUs, on which a role can have 8 workers"):
        placed(0, sampling_gpus=9)


def test_a_changed_config_gets_the_protocol_that_a_new_one_would():
    default = ArcticRLClientConfig(model_name="m").replace(seed=1)
    assert (default.comm_protocol, default.replace(training_gpus=2).comm_protocol) == ("inprocess", "ray")
    served = default.replace(url="http://127.0.0.1:8000")
    assert served.replace(seed=2).replace(training_gpus=2).comm_protocol == "http"


def test_a_containers_cpu_limit_bounds_the_cores_to_compute_on(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("ray._private.utils._get_docker_cpus", lambda: 7.0)
    assert usable_cores() == 7


def test_a_replica_of_several_gpus_gets_them_in_one_bundle():
    placement = placed(8, training_gpus=3, sampling_gpus=4, sampling_tp_size=2)
    assert [bundle["GPU"] for bundle in placement.bundles] == [1, 1, 1, 2, 2]
    assert placement.slots == {Role.TRAINING: [(0, 1), (1, 1), (2, 1)], Role.SAMPLING: [(3, 2), (4, 2)]}
    assert (placement.num_gpus, placement.beside_sampler, placement.borrowed) == (7, (), {})


def test_workers_that_share_a_replicas_gpus_borrow_one_each():
    placement = placed(8, training_gpus=3, sampling_gpus=2, sampling_tp_size=2, colocate=True)
    assert [bundle["GPU"] for bundle in placement.bundles] == [1, 2]
    assert placement.slots == {Role.TRAINING: [(1, 0), (1, 0), (0, 1)], Role.SAMPLING: [(1, 2)]}
    assert placement.borrowed == {(Role.TRAINING, 0): (0, 0), (Role.TRAINING, 1): (0, 1)}
    assert placement.beside_sampler == (Role.TRAINING,)


def test_a_replica_that_no_node_can_hold_is_refused():
    config = ArcticRLClientConfig(model_name="m", sampling_gpus=8, sampling_tp_size=4)
    check_replicas_fit(config, [4, 5])
    with pytest.raises(ConfigError, match="can hold 1 such replicas"):
        check_replicas_fit(config, [6, 3])
