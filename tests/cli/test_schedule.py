"""The parameters and exit codes of `raygpu run`, and `raygpu schedule`."""

import ast
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from raygpu import get_run, list_runs
from raygpu.cli import app, exits, parameters
from raygpu.cli.schedules import crontab
from raygpu.cli.schedules.cron import Cron
from raygpu.cli.schedules.job import as_yaml
from raygpu.errors import InvalidOption
from raygpu.storage import locks
from tests.promises.outputs import pinned
from tests.support.commands import eventually, in_background, raygpu, raygpu_json, write_script

AWKWARD = """it's "50%" \\% \\\\ $(echo A) `echo B` $HOME $$ # é"""
SCRIPT = """
import json, sys
note = ""
rounds = 10
print(json.dumps([note, rounds, sys.argv[1:]]))
"""
CRONJOB = ("--as", "cronjob", "--image", "lab/raygpu:1")
DATABRICKS = ("--as", "databricks", "--library", "./dist/raygpu.whl")
CRONTAB = ("--as", "crontab")


@pytest.fixture
def script(home, tmp_path, monkeypatch):
    (project := tmp_path / "a 100% 'project'").mkdir()
    monkeypatch.chdir(project)
    Path("cluster_configs").mkdir()
    Path("cluster_configs/lab.yaml").write_text("provider: local\n")
    return write_script(Path(), SCRIPT, "My job.py")


def schedule(script, *flags):
    arguments = ["schedule", str(script), "--cron", "30 2 * * 1-5", *flags]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def after_cron(command):
    """What Debian's cron hands to sh: the text before a bare %, without its escapes."""
    kept = re.match(r"(\\.|[^%])*", command)[0]
    return re.sub(r"\\(.)", lambda pair: pair[1] if pair[1] in "%\\" else pair[0], kept)


def sh(command):
    return subprocess.run(["sh", "-c", command], capture_output=True, timeout=60, cwd="/")


def value_of(source, text):
    code, names = ast.parse(source), {}
    parameters.apply(code, [f"x={text}"])
    exec(compile(code, "script", "exec"), names)
    return names["x"]


@pytest.mark.parametrize(
    ("source", "text", "expected"),
    [
        ("x = 1", "-5", -5),
        ("x = 0.5", "2", 2.0),
        ("x: float = 1", "1e-3", 0.001),
        ("x = True", "False", False),
        ("x = None", "007", "007"),
        ("x: int | None = None", "7", 7),
        ("x = (1,)", '[2, "a", null]', (2, "a", None)),
        ("x = ''\nx = x.upper()", "a=b", "A=B"),
    ],
)
def test_a_parameter_has_the_type_of_its_default(source, text, expected):
    assert repr(value_of(source, text)) == repr(expected)


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        ("x = 1", "0.5", "a whole number"),
        ("x = 1.0", "nan", "a number"),
        ("x = []", '"abc"', "a JSON list"),
        ("x = False", "maybe", "true or false"),
        ("x = len('')\nxx = 1", "1", "no parameter 'x'. Did you mean 'xx'"),
        ("x = 1\nx = 2", "3", "again on line 2"),
    ],
)
def test_a_parameter_that_would_not_hold_is_refused(source, text, message):
    with pytest.raises(InvalidOption, match=message):
        value_of(source, text)


@given(st.text("ay1e.~:#-|'\"\\ \t\r\n\0\x85\u2028é{}$"))
def test_text_stays_text_in_a_script_and_in_yaml(text):
    assert value_of("x = ''", text) == text
    assert yaml.safe_load(as_yaml({"key": text})) == {"key": text}


def test_param_is_raygpus_before_the_script_and_the_scripts_after_it(script):
    late = ["--param", "rounds=7", "--lr", "1", "--param=x"]
    done = raygpu("run", "--gpus", 1, "--param", "note=a\nb", script, *late, "--simulate")
    assert json.loads(done.stdout) == ["a\nb", 10, late]
    assert "--param rounds comes after the script" in done.stderr


def test_a_detached_script_gets_its_parameters(script):
    started = raygpu_json("run", "--detach", f"--param=note={AWKWARD}", script, "--param", "x")
    pinned("run --detach", started)
    run = get_run(started["id"])
    run.result(timeout=60)
    assert json.loads(run.logs()) == [AWKWARD, 10, ["--param", "x"]]


def test_exit_codes(script):
    mistake = CliRunner().invoke(app, ["run", "--detach", "--param", "round=1", str(script)])
    assert (exits.code_of(mistake.exception), list_runs()) == (2, [])
    script.write_text("from raygpu.errors import RunTimeout\nraise RunTimeout('late')")
    done = raygpu("run", "--json", script, check=False)
    assert (done.returncode, json.loads(done.stdout)["exit_code"]) == (124, 124)


def test_sigterm_cancels_the_blocking_runs_of_every_thread_and_no_other(raygpu_cluster, tmp_path):
    source = """
        import threading, raygpu

        @raygpu.ray_launch(gpus=1, track=False)
        def waits():
            threading.Event().wait()

        print(waits.submit().id, file=open("submitted", "w"), end="", flush=True)
        threading.Thread(target=waits.distributed).start()
        try:
            waits.distributed()
        except BaseException:
            threading.Event().wait()
        """
    before = {run.id for run in list_runs()}
    command = ("-m", "raygpu", "run", "--json", write_script(tmp_path, source))
    with in_background(*command, cwd=tmp_path) as process:
        new = lambda: [run for run in list_runs() if run.id not in before]  # noqa: E731
        eventually(lambda: [run.status() for run in new()] == ["running"] * 3)
        process.terminate()
        output = process.communicate(timeout=60)[0]
    submitted = get_run((tmp_path / "submitted").read_text())
    statuses = {run.id: run.status() for run in new()}
    submitted.cancel()
    assert process.returncode == 143
    assert '"exit_code": 143' in output
    assert (statuses.pop(submitted.id), *statuses.values()) == ("running", "cancelled", "cancelled")


@pytest.mark.parametrize(
    ("expression", "standard", "quartz"),
    [
        ("30 2 * * 1-5", "30 2 * * 1-5", "0 30 2 ? * MON-FRI"),
        ("*/15 8-18/4 * jan,Jul *", "*/15 8,12,16 * 1,7 *", "0 0/15 8,12,16 * 1,7 ?"),
        ("0 0 * * 5-7", "0 0 * * 0,5-6", "0 0 0 ? * SUN,FRI-SAT"),
        ("0 0 */10 */6 *", "0 0 1,11,21,31 1,7 *", "0 0 0 1,11,21,31 1,7 ?"),
        ("0 0 1-31 * MON", "0 0 * * *", "0 0 0 * * ?"),
        ("@weekly", "0 0 * * 0", "0 0 0 ? * SUN"),
    ],
)
def test_cron_dialects(expression, standard, quartz):
    assert (str(Cron.parse(expression)), Cron.parse(expression).quartz()) == (standard, quartz)


@pytest.mark.parametrize(
    "expression",
    [
        *("* * * *", "0 0 0 * * ?", "@reboot", "60 * * * *", "*/0 * * * *", "*/90 * * * *"),
        *("5/15 * * * *", "0 5-1 * * *", "0 0 L * *", "0 0 30 2 *", "0 0 */2 * 1", "0 0 1 * 1"),
    ],
)
def test_what_quartz_or_any_cron_cannot_say_is_refused(expression):
    with pytest.raises(InvalidOption, match="--cron is"):
        Cron.parse(expression).quartz()


def subsets(span):
    steps = st.integers(1, len(span)).map(lambda step: set(span[::step]))
    return (st.sets(st.sampled_from(span), min_size=1) | steps).map(sorted)


@given(*map(subsets, (range(60), range(24), range(1, 29), range(1, 13), range(6))))
def test_writing_a_schedule_keeps_its_times(minutes, hours, days, months, weekdays):
    cron = Cron(minutes, hours, days, months, weekdays)
    assert Cron.parse(str(cron)) == cron


@given(st.lists(st.text("%\\'\" $(){}`a#*~", max_size=8), min_size=1, max_size=4))
def test_any_words_survive_cron_and_sh(words):
    command = "printf '\\%s\\n' " + " ".join(map(crontab._quoted, words))
    assert sh(after_cron(command)).stdout.decode().splitlines() == words


def test_a_crontab_line_runs_the_script_and_never_twice_at_once(script, home):
    note = AWKWARD + " ${a} {{b}}"
    line = schedule(script, *CRONTAB, f"--param=note={note}", "--param=rounds=3", "--", "--x", "")
    *times, command = line.removesuffix("\n").split(" ", 5)
    assert times == ["30", "2", "*", "*", "1-5"]
    assert not home.exists()
    assert json.loads(sh(after_cron(command)).stdout) == [note, 3, ["--x", ""]]
    with locks.acquire(home / "locks" / "schedule-my-job"):
        skipped = sh(after_cron(command))
    assert (skipped.returncode, skipped.stdout) == (75, b"")


def test_a_cronjob_runs_from_the_files_that_it_mounts(script, tmp_path):
    note = AWKWARD + "\n$(RAYGPU_HOME) ${a} {{b}}"
    flags = ["--cluster=lab", "--service-account=runner", "--timezone=Asia/Tokyo"]
    flags += [f"--param=note={note}"]
    files, cronjob = yaml.safe_load_all(text := schedule(script, *CRONJOB, *flags, "--", "y"))
    assert '- "y"' in text
    spec = cronjob["spec"]
    assert (spec["concurrencyPolicy"], spec["timeZone"]) == ("Forbid", "Asia/Tokyo")
    pod = spec["jobTemplate"]["spec"]["template"]["spec"]
    assert pod["serviceAccountName"] == "runner"
    assert pod["volumes"][1]["configMap"]["name"] == files["metadata"]["name"]
    [container] = pod["containers"]
    for mount in container["volumeMounts"][1:]:
        (path := Path(f"{tmp_path}{mount['mountPath']}")).parent.mkdir(exist_ok=True)
        path.write_text(files["data"][mount["subPath"]])
    assert (tmp_path / "job/cluster_configs/lab.yaml").read_text() == "provider: local\n"
    variables = {f"$({each['name']})": each["value"] for each in container["env"]} | {"$$": "$"}
    expanded = [
        re.sub(r"\$\$|\$\(\w+\)", lambda m: variables.get(m[0], m[0]), word)
        for word in container["args"]
    ]
    assert "--cluster=/job/cluster_configs/lab.yaml" in expanded
    done = raygpu(*(word.replace("/job/", f"{tmp_path}/job/") for word in expanded))
    assert json.loads(done.stdout) == [note, 10, ["y"]]


@pytest.mark.parametrize("text", ["a" * 270_000, "<" * 45_000], ids=["plain", "escaped"])
def test_a_script_that_kubectl_apply_would_refuse_is_refused(script, text):
    script.write_text(f"# {text[: len(text) * 9 // 10]}")
    assert "ConfigMap" in schedule(script, *CRONJOB)
    script.write_text(f"# {text}")
    with pytest.raises(InvalidOption, match=r"too large.*--project-at"):
        schedule(script, *CRONJOB)


def test_a_project_in_the_image_needs_no_config_map(script):
    printed = schedule(script.absolute(), *CRONJOB, "--project-at=/app", "--cluster=lab", "--json")
    [cronjob] = json.loads(printed)["documents"]
    [container] = cronjob["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert container["workingDir"] == "/app"
    assert container["args"] == ["run", "--cluster=./cluster_configs/lab.yaml", "--", "./My job.py"]


@pytest.mark.parametrize("compute", [DATABRICKS[2:], ("--compute", "0101-abc")])
def test_the_databricks_sdk_knows_every_field_of_the_job(script, compute):
    jobs = pytest.importorskip("databricks.sdk.service.jobs")
    printed = schedule(script, *DATABRICKS[:2], *compute, f"--param=note={AWKWARD}\n", "--gpus=2")
    fields = yaml.safe_load(printed)["resources"]["jobs"]["my-job"]
    job = jobs.JobSettings.from_dict(fields)
    assert job.as_dict() == fields
    assert (job.max_concurrent_runs, job.queue.enabled) == (1, False)
    assert job.schedule.quartz_cron_expression == "0 30 2 ? * MON-FRI"
    assert job.tasks[0].python_wheel_task.parameters == [
        *("run", "--gpus=2", f"--param=note={AWKWARD}\n", "--", "${workspace.file_path}/My job.py")
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((*CRONTAB, "--param=note=a\nb"), "line break"),
        ((*CRONTAB, "--param=note=" + "a" * 1000), "cron reads 990"),
        ((*CRONTAB, "--timezone=UTC"), "machine's time zone"),
        ((*CRONTAB, "--image=a"), "only for --as cronjob"),
        ((*CRONTAB, "--param=round=1"), "Did you mean 'rounds'"),
        ((*CRONTAB, "--cluster=lap"), "Did you mean 'lab'"),
        ((*CRONTAB, "--param=note=db://me:hidden@host"), "'--param=note=db://host' has credent"),
        ((*CRONJOB, "--name=A $(b)"), "as in 'a-b'"),
        ((*CRONJOB, "--timezone=Europe/Pari"), "Did you mean 'Europe/Paris'"),
        ((*CRONJOB, "--secret=A b"), "A Kubernetes name"),
        ((*CRONJOB, "--param=note=" + os.fsdecode(b"\xff")), "not UTF-8"),
        (CRONJOB[:2], "needs --image"),
        ((*DATABRICKS, "--param=note=${var.a}"), "as a reference"),
        ((*DATABRICKS, "--", "{{job.id}}"), "as a reference"),
        (DATABRICKS[:2], "needs raygpu"),
    ],
)
def test_what_a_scheduler_would_get_wrong_is_refused(script, flags, message):
    with pytest.raises(InvalidOption, match=message):
        schedule(script, *flags)


def test_a_cluster_that_is_only_running_cannot_be_scheduled_on(raygpu_cluster, tmp_path):
    with pytest.raises(InvalidOption, match="may be gone"):
        schedule(write_script(tmp_path, ""), *CRONJOB, "--cluster", os.environ["RAYGPU_CLUSTER"])
