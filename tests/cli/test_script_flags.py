"""A flag that both `raygpu run` and its script have."""

import pytest

from tests.support.commands import raygpu, write_script


@pytest.fixture
def script(home, tmp_path):
    source = """
        import argparse

        parser = argparse.ArgumentParser()
        parser.add_argument("-g", "--gpus", default="1")
        parser.add_argument("--dry-run", action="store_true")
        print(*vars(parser.parse_args()).values())
    """
    return write_script(tmp_path, source)


def test_it_is_said_who_took_it(script):
    taken = raygpu("run", script, "--gpus=2", "--simulate")
    assert (taken.stdout, taken.stderr.count("raygpu took")) == ("1 False\n", 1)
    assert "raygpu took --gpus" in taken.stderr
    clear = raygpu("run", "--gpus=2", script, "--", "--gpus=3", "--dry-run")
    assert (clear.stdout, clear.stderr) == ("3 True\n", "")


def test_a_script_is_not_run_without_its_own_dry_run(script):
    refused = raygpu("run", script, "--dry-run", check=False)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "has a --dry-run of its own" in refused.stderr
    assert "ended without a launch" in raygpu("run", "--dry-run", script).stderr
    script.write_text("import typer\ndef main(dry_run: bool = False): ...\ntyper.run(main)")
    assert "of its own" in raygpu("run", script, "--dry-run", check=False).stderr
