"""Each subset of the sections is self-contained. ../tests/test_vendoring.py also runs them."""

import subprocess
import sys

import pytest
from support import SUBSETS, extract_sections


@pytest.mark.parametrize("sections", SUBSETS, ids="+".join)
def test_subset_has_no_undefined_names(directory, sections):
    (directory / "subset.py").write_text(extract_sections(*sections), "utf-8")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "subset.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("sections", SUBSETS, ids="+".join)
def test_ruff_removes_the_unused_imports_of_a_subset(directory, sections):
    (directory / "subset.py").write_text(extract_sections(*sections), "utf-8")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "subset.py"]
    subprocess.run([*command, "--fix"], capture_output=True)
    result = subprocess.run([*command, "--select", "F"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout

    output = subprocess.check_output([sys.executable, "subset.py", "--version"])
    assert bool(output) == ("Command line" in sections)
