import pytest


@pytest.fixture(scope="package", autouse=True)
def two_nodes():
    """A Ray of two nodes on loopback, over which the workers of a role are spread."""
    import ray
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 200 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    cluster.add_node(**small)
    ray.init(address=cluster.address)
    yield
    ray.shutdown()
    cluster.shutdown()
