import os
import subprocess
import sys

import gpumem
import pytest

# With GPUMEM_TEST_GPU set, the tests in gpu/ run too, on gpumem.
if os.environ.get("GPUMEM_TEST_GPU"):
    gpumem.install()
else:
    collect_ignore = ["gpu"]


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder, with nothing that an install in this process has set."""

    def run(*arguments, path=(), **environment):
        folders = [*map(str, path), os.path.dirname(os.path.dirname(gpumem.__file__))]
        environment = {**os.environ, "GPUMEM_PYTHON": "", "PYTHONPATH": os.pathsep.join(folders), **environment}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300, check=False)

    return run
