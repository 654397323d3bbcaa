"""Real Ray clusters on this machine, whose nodes are processes."""

import os
from contextlib import contextmanager

import ray
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import ClusterConfig

from prefray.cluster.connect import TOKEN, environment

SMALL_STORE = {"object_store_memory": 80 << 20}


@contextmanager
def head_node(**options):
    """It has no CPUs, so that the loss of a worker never takes the cluster with it."""
    options = {"num_cpus": 0, "include_dashboard": False} | SMALL_STORE | options
    with environment({"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", TOKEN)}):
        cluster = Cluster(initialize_head=True, head_node_args=options)
        try:
            ray.init(cluster.address, logging_level="error", log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@contextmanager
def autoscaling(resources, most):
    """In the block, the cluster says that it could grow to `most` such nodes."""
    report = ray._private.worker.global_worker.gcs_client.report_cluster_config
    group = {"name": "workers", "resources": resources, "max_count": most}
    report(ClusterConfig(node_group_configs=[group]).SerializeToString())
    try:
        yield
    finally:
        report(ClusterConfig().SerializeToString())


def live_actors():
    """By role and rank."""
    actors = ray._private.state.actors().values()
    return {a["Name"].rpartition("-")[0]: a for a in actors if a["State"] == "ALIVE"}


def reservations():
    groups = ray.util.placement_group_table().values()
    return [group for group in groups if group["state"] != "REMOVED"]
