"""The two steps in which the wheel differs from one of pure Python."""

import subprocess
from pathlib import Path

from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class BuildWithLibrary(build_py):  # type: ignore[misc]
    """Adds the shared libraries and the command, which take Go, make and a C compiler."""

    def run(self) -> None:
        super().run()
        packages = Path("python" if self.editable_mode else self.build_lib)
        subprocess.run(["make", "python", f"PACKAGE={packages / 'gpumem'}"], check=True)


class PlatformWheel(bdist_wheel):  # type: ignore[misc]
    """Marks the wheel as for this platform and any Python, since ctypes loads both libraries."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.root_is_pure = False

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]
