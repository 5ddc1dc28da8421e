"""What every provider does: plan, up, connect and down."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from raygpu.errors import InvalidOption, suggest
from raygpu.hardware.nodes import Node
from raygpu.hardware.resources import Resources
from raygpu.processes import ProcessId


@dataclass(frozen=True)
class Plan:
    """What `up` would make."""

    nodes: list[Node]
    files: dict[str, str] = field(default_factory=dict)
    commands: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True)
class Endpoint:
    """How a process on this machine reaches a running cluster."""

    env: Mapping[str, str | None]  # None unsets a variable
    is_up: Callable[[], bool] = lambda: True  # cheap: it is asked several times a second

    def applied_to(self, environ: Mapping[str, str]) -> dict[str, str]:
        merged = {**environ, **self.env}
        return {name: value for name, value in merged.items() if value is not None}


class Provider(BaseModel, ABC):
    """A kind of cluster. Its fields are the keys of its config file.

    A cluster's handle is a private folder, made before the cluster is. The provider keeps there,
    as JSON, whatever another process needs to connect to the cluster or to take it down.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    provider: str

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] != "extra_forbidden":
                raise InvalidOption(f"In {source}, {key}: {problem['msg']}.") from None
            raise InvalidOption(
                f"In {source}, {key!r} is not a key.{suggest(key, cls.model_fields)} "
                f"The keys are: {', '.join(cls.model_fields)}."
            ) from None

    def simulates(self, resources: Resources) -> bool:
        return resources.simulate

    @abstractmethod
    def available_gpus(self, gpu_type: str | None) -> int:
        """How many GPUs a command that names no count should ask for."""

    @abstractmethod
    def plan(self, resources: Resources) -> Plan:
        """Change nothing. Raise NotEnoughGPUs if it is already clear that `up` can't succeed."""

    @abstractmethod
    def up(self, folder: Path, resources: Resources, owner: ProcessId) -> None:
        """Start the cluster. It stops itself when `owner` dies."""

    @abstractmethod
    def connect(self, folder: Path) -> AbstractContextManager[Endpoint]:
        """A way to the cluster, which owns any tunnel."""

    @abstractmethod
    def down(self, folder: Path) -> None:
        """Stop the cluster, however far `up` got. Harmless to repeat."""
