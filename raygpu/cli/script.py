"""raygpu run."""

import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated

from typer import Argument, Exit

from raygpu.cli import launching
from raygpu.cli.flags import with_groups
from raygpu.cli.output import AsJson, report, stdout_reserved
from raygpu.errors import InvalidOption, RayGPUError
from raygpu.launch import script_flags
from raygpu.launch.options import Options
from raygpu.launch.run import get_run
from raygpu.launch.script_flags import ScriptFlags


@with_groups
def run(
    script: Annotated[Path, Argument(metavar="SCRIPT", help="A Python file.")],
    where: launching.ClusterFlags,
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ARG]...", help="For the script; after --, all are.")
    ] = None,
    detach: launching.Detach = False,
    dry_run: launching.DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Run a script that uses the decorators, with serverless_gpu importable.

    The launch flags win over what the script's decorators say.
    """
    if not script.is_file() or script.suffix == ".ipynb":
        raise InvalidOption(f"{script} is not a Python file. Give the path of a script.")
    overrides, argv = where.given(), [str(script), *(arguments or [])]
    Options().updated(overrides)
    if detach and not dry_run:
        from raygpu.cli import detached_script

        launching.report_detached(as_json, detached_script.detach(argv, overrides))
        return
    flags = ScriptFlags(overrides, dry_run, run_ids=[])
    try:
        with stdout_reserved(as_json):
            code = _exit_code(argv, flags)
    except script_flags.DryRun as stop:
        launching.report_dry_run(as_json, stop.description)
        return
    if as_json:
        runs = [
            {"id": run_id, "status": get_run(run_id).status()} for run_id in flags.run_ids or ()
        ]
        report(as_json, {"exit_code": code, "runs": runs}, "")
    raise Exit(code)


def _run_here(argv: Sequence[str], flags: ScriptFlags) -> None:
    """As `python SCRIPT` would. It stays `__main__` afterwards, for its exit handlers."""
    import raygpu.compat  # noqa: F401

    path = Path(argv[0]).absolute()
    sys.argv = list(argv)
    sys.path.insert(0, str(path.resolve().parent))
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = str(path)
    with script_flags.applied(flags):
        exec(compile(path.read_bytes(), path, "exec"), vars(script))


def _exit_code(argv: Sequence[str], flags: ScriptFlags) -> int:
    try:
        _run_here(argv, flags)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except RayGPUError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except Exception as error:
        _print_from_script(error, str(Path(argv[0]).absolute()))
        return 1
    return 0


def _print_from_script(error: Exception, script: str) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
