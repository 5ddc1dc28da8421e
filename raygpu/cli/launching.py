"""The launch flags, and what --detach and --dry-run print."""

import shlex
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from raygpu.cli.output import report
from raygpu.console import counted, format_bytes
from raygpu.hardware.nodes import Node, describe_nodes
from raygpu.launch.options import Options
from raygpu.launch.run import Run


@dataclass(frozen=True)
class ClusterFlags:
    gpus: Annotated[int | None, Option(metavar="N", help="How many GPUs in all.")] = None
    gpu_type: Annotated[str | None, Option(metavar="T", help="Such as A10 or H100.")] = None
    cluster: Annotated[str | None, Option(metavar="C", help="A cluster's name or config.")] = None
    simulate: Annotated[bool, Option("--simulate", help="Logical GPUs, computed on CPUs.")] = False

    def given(self) -> dict[str, Any]:
        flags = {**vars(self), "simulate": self.simulate or None}
        return {name: value for name, value in flags.items() if value is not None}

    def options(self, least_simulated: int = 1, *, may_ask: bool = True) -> Options:
        """With no --gpus, all the GPUs there are of the type, or none."""
        from raygpu.clusters.target import Target

        options = Options().updated(self.given())
        if self.gpus is not None:
            return options
        target = Target.resolve(options.cluster_name())
        if target.would_simulate(options.resources()):
            return options.updated({"gpus": least_simulated})
        if target.provider.is_remote and not may_ask:
            return options
        # A type that isn't there must be refused, and not quietly become the CPUs.
        return options.updated(
            {"gpus": target.available_gpus(self.gpu_type) or int(bool(self.gpu_type))}
        )


Detach = Annotated[bool, Option("--detach", help="Print the run's id and leave it running.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would start, and start nothing.")]


def report_detached(as_json: bool, run: Run[Any]) -> None:
    text = f"{run.id}\nFollow it with `raygpu logs --follow {run.id}`."
    report(as_json, {"id": run.id, "status": run.status()}, text)


def report_dry_run(as_json: bool, description: Mapping[str, Any]) -> None:
    lines = [f"{description['name']} would run on cluster {description['request']['cluster']}:"]
    for node in (Node(**fields) for fields in description["nodes"]):
        lines.append(
            f"  a node with {describe_nodes([node])}{' (simulated)' * node.simulated}, "
            f"{counted(int(node.cpus), 'CPU')} and {format_bytes(node.memory)} of memory"
        )
    for name, text in description["files"].items():
        lines += [f"  {name}:", textwrap.indent(text.rstrip(), "    ")]
    lines += [f"  $ {shlex.join(command)}" for command in description["commands"]]
    report(as_json, description, "\n".join(lines))
