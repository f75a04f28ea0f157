"""What the manual tells a new user to run."""

from pathlib import Path

import pytest

EXAMPLES = sorted(Path(__file__).parents[3].glob("docs/examples/*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs(python, example):
    result = python("-m", "gpumem", example)
    assert result.returncode == 0, result.stdout + result.stderr


def test_doctor_passes_its_self_test_through_pytorch(python):
    result = python("-c", "import sys, gpumem._command as c; sys.exit(c.main())", "doctor")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed: tensors" in result.stdout
