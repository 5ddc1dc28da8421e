"""Where a call will run: what `cluster=` means."""

import contextlib
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from raygpu.clusters.cluster import Cluster
from raygpu.errors import InvalidOption
from raygpu.hardware.resources import Resources
from raygpu.providers import load_provider
from raygpu.providers.base import Plan, Provider

THIS_MACHINE = "local"


@dataclass(frozen=True)
class Target:
    """A cluster that is running, or the provider of one that will be started for the call."""

    name: str
    provider: Provider
    running: Cluster | None = None

    @classmethod
    def resolve(cls, cluster: str | None) -> Self:
        if cluster in (None, THIS_MACHINE):
            return cls(THIS_MACHINE, load_provider({"provider": "local"}))
        assert cluster is not None
        if running := Cluster.find(cluster):
            return cls(cluster, load_provider(running.config), running)
        if (path := Path(cluster).expanduser()).is_file():
            return cls(path.stem, _read_config(path))
        raise InvalidOption(
            f"cluster is {cluster!r}, which is neither a running cluster nor a config file. "
            f'Give the path of a config, or "{THIS_MACHINE}" for this machine.'
        )

    def __str__(self) -> str:
        return "this machine" if self.name == THIS_MACHINE else f'cluster "{self.name}"'

    def available_gpus(self, gpu_type: str | None) -> int:
        if self.running:
            return sum(node.gpus for node in self.running.nodes if node.has_type(gpu_type))
        return self.provider.available_gpus(gpu_type)

    def would_simulate(self, resources: Resources) -> bool:
        """Whether GPUs would be made up for the call, in whatever number it asks for."""
        return not self.running and self.provider.simulates(resources)

    def plan(self, resources: Resources) -> Plan:
        """The nodes that the call will have. Raises NotEnoughGPUs if they won't do."""
        if not self.running:
            return self.provider.plan(resources)
        nodes = self.running.nodes
        if resources.simulate and not all(node.simulated for node in nodes):
            raise InvalidOption(
                f"simulate is on, but {self} is already running with real hardware. "
                "Turn simulate off, or leave out cluster."
            )
        resources.place(nodes, str(self))
        return Plan(nodes)

    def acquire(self, resources: Resources, name: str) -> AbstractContextManager[Cluster]:
        """The running cluster, left as it is, or a new one called `name` for the block."""
        if self.running:
            return contextlib.nullcontext(self.running)
        return Cluster.started(name, self.provider, resources)


def _read_config(path: Path) -> Provider:
    import yaml

    try:
        config = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, OSError) as error:
        raise InvalidOption(f"Can't read {path} as YAML: {error}") from None
    if not isinstance(config, dict):
        raise InvalidOption(f"{path} is not a cluster config. It needs a line `provider: local`.")
    return load_provider(config, str(path))
