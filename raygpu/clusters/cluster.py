"""A cluster's record, which is written before the cluster exists and removed after it is gone."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from raygpu import settings
from raygpu.hardware.nodes import Node
from raygpu.hardware.resources import Resources
from raygpu.processes import ProcessId
from raygpu.providers import load_provider
from raygpu.providers.base import Endpoint, Provider
from raygpu.storage import files

FORMAT = 1


@dataclass(frozen=True)
class Cluster:
    folder: Path
    config: dict[str, Any]
    nodes: list[Node]

    @classmethod
    def find(cls, name: str) -> Self | None:
        if not files.is_plain_name(name):
            return None
        try:
            record = files.read_document(_folder(name) / "cluster.json", FORMAT)
        except FileNotFoundError:
            return None
        return cls(_folder(name), record["config"], [Node(**node) for node in record["nodes"]])

    @classmethod
    @contextlib.contextmanager
    def started(cls, name: str, provider: Provider, resources: Resources) -> Iterator[Self]:
        """A new cluster that lasts until the block ends, or this process does."""
        config, nodes = provider.model_dump(mode="json"), provider.plan(resources).nodes
        cluster = cls(files.private_folder(_folder(name)), config, nodes)
        try:
            record = {"config": config, "nodes": list(map(asdict, nodes))}
            files.write_document(cluster.folder / "cluster.json", FORMAT, record)
            provider.up(cluster.folder, resources, ProcessId.of(os.getpid()))
            yield cluster
        finally:
            cluster.down()

    def connect(self) -> AbstractContextManager[Endpoint]:
        return load_provider(self.config).connect(self.folder)

    def down(self) -> None:
        load_provider(self.config).down(self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)


def _folder(name: str) -> Path:
    return settings.home() / "clusters" / name
