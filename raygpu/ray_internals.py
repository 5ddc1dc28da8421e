"""Every use of a private Ray API. tests/test_ray_internals.py fails when one of them moves."""

from collections.abc import Mapping
from typing import Any

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.state import jobs
from ray._private.worker import global_worker
from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply

_GCS_TIMEOUT_SECONDS = 10


class _QuietNode(Node):
    """A Ray node with no dashboard process.

    The public ways to start a head always start that process, dashboard or not, and it asks
    cloud metadata addresses where it runs.
    """

    def start_api_server(self, **_: Any) -> None:  # type: ignore[override]
        self._webui_url = ""  # type: ignore[assignment]

    def get_resource_and_label_spec(self) -> Any:
        spec = super().get_resource_and_label_spec()
        # Ray adds the type of device 0, which may not be among this node's devices.
        for name in [name for name in spec.resources if name.startswith("accelerator_type:")]:
            if name not in self._ray_params.resources:
                del spec.resources[name]
        return spec


def start_node(
    *,
    head_address: str | None,
    temp_dir: str,
    cpus: int,
    gpus: int,
    memory: int,
    object_store_memory: int,
    resources: Mapping[str, float],
    labels: Mapping[str, str],
    system_config: Mapping[str, Any],
) -> str:
    """Start a node on loopback and free ports, as children of this process.

    Returns the cluster's address. With no `head_address` the node is the head.
    """
    is_head = head_address is None
    params = RayParams(
        gcs_address=head_address,
        node_ip_address="127.0.0.1",
        temp_dir=temp_dir,
        num_cpus=cpus,
        num_gpus=gpus,
        memory=memory,
        object_store_memory=object_store_memory,
        resources=dict(resources),
        labels=dict(labels),
        dashboard_agent_listen_port=0,
        no_monitor=True,
        # The nodes share a log folder, so a second monitor would send every line twice.
        include_log_monitor=is_head,  # type: ignore[arg-type]
        _system_config=dict(system_config) if is_head else None,
    )
    return str(_QuietNode(params, head=is_head, shutdown_at_exit=False).gcs_address)


def waiting_requests() -> list[dict[str, float]]:
    """The resources of each kind of task or actor that is waiting for a node, in any job."""
    client = global_worker.gcs_client  # type: ignore[attr-defined]
    reply = GetClusterResourceStateReply.FromString(
        client.get_cluster_resource_state(_GCS_TIMEOUT_SECONDS)
    )
    pending = reply.cluster_resource_state.pending_resource_requests
    return [dict(entry.request.resources_bundle) for entry in pending]


def waiting_groups() -> list[list[dict[str, float]]]:
    """The bundles of each of this job's placement groups that is not yet placed."""
    job = ray.get_runtime_context().get_job_id()
    return [
        list(group["bundles"].values())
        for group_id, group in ray.util.placement_group_table().items()
        if group["state"] == "PENDING" and group_id.endswith(job)
    ]


def live_jobs() -> int:
    """How many drivers are connected to the cluster."""
    return sum(not job["IsDead"] for job in jobs())
