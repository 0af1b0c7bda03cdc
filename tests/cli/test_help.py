import re
import subprocess
import sys
from pathlib import Path

import pytest

from streampca.cli import main


@pytest.mark.parametrize("command", [[], ["fit"]])
def test_help_imports_no_large_library(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "streampca", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("Usage: streampca")
    assert "click" in imported
    assert not imported & {"numpy", "xarray", "dask", "rich"}


@pytest.mark.parametrize("name", main.commands)
def test_the_manual_names_every_command_and_option(name):
    manual = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text()
    words = set(re.findall(r"[\w-]+", manual))
    assert f"streampca {name}" in manual
    for option in main.commands[name].params:
        assert option.param_type_name == "argument" or words & {*option.opts, *option.secondary_opts}
