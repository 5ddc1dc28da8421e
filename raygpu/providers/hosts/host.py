"""A machine that has been made ready to run raygpu's own operations."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any, Self, TypeVar

from raygpu.errors import ClusterError
from raygpu.hardware.resources import Resources
from raygpu.providers.base import LocalFile, Provider, Say
from raygpu.providers.bridging import bridge_arguments
from raygpu.providers.hosts.shell import Shell, abort_all
from raygpu.shipping import environments
from raygpu.shipping.archive import Archive
from raygpu.wire.call import current_versions

SET_UP_SECONDS = 3600
_LOADER = "import sys; exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"

Item = TypeVar("Item")
Value = TypeVar("Value")


class ShellProvider(Provider):
    """The keys of a config whose machines are reached by a shell."""

    ssh_config: LocalFile | None = None
    python: str | None = None
    environment: environments.Environment = "ai"
    home: str = "~/.raygpu"
    simulate: bool = False

    def simulates(self, resources: Resources) -> bool:
        return self.simulate or resources.simulate

    def bootstrap_arguments(self) -> list[str]:
        python = self.python or "python3"
        # A login starts in the home folder, and the quotes would keep a shell from reading ~.
        return [python.removeprefix("~/"), "-c", _LOADER]


@dataclass(frozen=True)
class Host:
    shell: Shell
    python: str
    source: str
    home: str

    @classmethod
    def prepared(cls, shell: Shell, config: ShellProvider, say: Say) -> Self:
        script = Path(__file__).with_name("bootstrap.py").read_bytes()
        raygpu, ours = Archive.of_raygpu(), current_versions()
        request: dict[str, Any] = {"home": config.home, "digest": raygpu.digest}
        request |= {"minor": ours["Python"], "requirements": None}
        if config.python is None:
            pins = environments.requirements(config.environment)
            request["requirements"] = [*config.pip_options, *pins]
        data = b"%d\n%b%b\n%b" % (len(script), script, json.dumps(request).encode(), raygpu.data)
        arguments = config.bootstrap_arguments()
        if shell.host is None and config.python:
            arguments[0] = str(Path(config.python).expanduser())
        found = shell.ask(arguments, data, SET_UP_SECONDS, say)
        _check(found, ours, shell)
        return cls(shell, found["python"], found["source"], found["home"])

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "shell": Shell(**fields["shell"])})

    def arguments(self, module: str) -> list[str]:
        variables = [f"PYTHONPATH={self.source}", f"RAYGPU_HOME={self.home}"]
        return ["env", *variables, self.python, "-P", "-m", module]

    def ask(self, module: str, operation: str, timeout: float = 60, **arguments: object) -> Any:
        """Call a function of a module that ends with `operations.serve`."""
        data = json.dumps(arguments).encode()
        return self.shell.ask([*self.arguments(module), operation], data, timeout, print)

    def bridge(self, cluster_folder: str) -> list[str]:
        arguments = bridge_arguments(self.python, self.source, cluster_folder, self.home)
        return self.shell.command(arguments)


def on_each(work: Callable[[Item], Value], items: Sequence[Item]) -> list["Future[Value]"]:
    """All at once, and each to its end. An interruption ends the commands that they wait for."""
    outcomes: list[Future[Value]] = [Future() for _ in items]

    def run(item: Item, outcome: "Future[Value]") -> None:
        try:
            outcome.set_result(work(item))
        except Exception as error:
            outcome.set_exception(error)

    for pair in zip(items, outcomes, strict=True):
        Thread(target=run, args=pair, daemon=True).start()
    try:
        for outcome in outcomes:
            outcome.exception()
    except BaseException:
        abort_all()
        raise
    return outcomes


def _check(found: dict[str, Any], ours: dict[str, str], shell: Shell) -> None:
    theirs = {"Python": found["minor"], "Ray": found["have"].get("ray", "none")}
    problems = [
        f"{name} is {ours[name]} at the caller and {version} there"
        for name, version in theirs.items()
        if version != ours[name]
    ]
    if missing := [name for name in environments.NEEDED if name not in found["have"]]:
        problems.append(f"it lacks {', '.join(missing)}")
    if problems:
        raise ClusterError(
            f"{found['python']} on {shell} can't run this call: {'; '.join(problems)}.\nMend that, "
            "or leave `python` out of the cluster's config to have a matching environment set up."
        )
