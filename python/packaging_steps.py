"""The two steps in which the wheel differs from one of pure Python."""

import re
import subprocess
from pathlib import Path

from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

OLDEST_GLIBC = 28  # glibc 2.28, as in PyTorch's own wheels


class BuildWithLibrary(build_py):  # type: ignore[misc]
    """Adds the shared libraries and the command, which take Go, make and a C compiler, and the file that reads GPUMEM=1."""

    def run(self) -> None:
        super().run()
        packages = Path("python" if self.editable_mode else self.build_lib)
        subprocess.run(["make", "python", f"PACKAGE={packages / 'gpumem'}"], check=True)
        if not self.editable_mode:
            self.copy_file("python/gpumem.pth", self.build_lib)


class PlatformWheel(bdist_wheel):  # type: ignore[misc]
    """Marks the wheel as for this platform and any Python, since ctypes loads both libraries."""

    def finalize_options(self) -> None:
        self.distribution.has_ext_modules = lambda: True  # setuptools did not compile them, so it does not know
        super().finalize_options()

    def get_tag(self) -> tuple[str, str, str]:
        """Names the newest glibc that a compiled file asks for, so that pip refuses the wheel where it could not load."""
        platform = super().get_tag()[2]
        compiled = Path(self.get_finalized_command("build_py").build_lib).glob("gpumem/lib/*")
        needed = [int(minor) for file in compiled for minor in re.findall(rb"\0GLIBC_2\.(\d+)", file.read_bytes())]
        if needed and platform.startswith("linux_"):
            platform = f"manylinux_2_{max(OLDEST_GLIBC, *needed)}_{platform.removeprefix('linux_')}"
        return "py3", "none", platform
