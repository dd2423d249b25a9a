"""The package installs, outside the checkout, from a wheel and from a git URL."""

import glob
import json
import os
import subprocess
import sys

import pytest
from support import ROOT

import channels


def run_command(*command):
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_package_installs_without_dependencies(source):
    os.remove("channels.py")
    requirement = f"git+{ROOT.as_uri()}"
    offline = []
    if source == "wheel":
        run_command(sys.executable, "-m", "pip", "wheel", "-q", ROOT)
        (requirement,) = glob.glob("*.whl")
        offline = ["--no-index"]
    run_command(sys.executable, "-m", "venv", "env")
    run_command("env/bin/pip", "install", "-q", *offline, requirement)
    listed = json.loads(run_command("env/bin/pip", "list", "--format=json"))
    installed = [package for package in listed if package["name"] not in ("pip", "setuptools")]
    assert installed == [{"name": "agent-channels", "version": channels.__version__}]
    run_command("env/bin/channels", "post", "chat.db", "Researcher", "text")
    output = run_command("env/bin/python", "-m", "channels", "read", "chat.db")
    assert output.endswith("\n    text\n\n")
