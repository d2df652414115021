"""Hatchling's build hook, which compiles the kernel for a wheel or an editable install."""

import os
import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

# This folder is not on the path of a build.
kernel = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("build.py"))))

# Where ziglang has wheels. Asking for it elsewhere would fail the install.
HAS_ZIG = "sys_platform in 'linux darwin win32' and platform_machine in 'x86_64 AMD64 aarch64 arm64 ARM64'"


class KernelHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """Zig takes 400 MB, so it is asked for only when nothing else builds these very sources."""
        if "FBMODEL_WHEEL" in os.environ:
            return [kernel.ZIG_REQUIREMENT]
        if os.environ.get("FBMODEL_KERNELS") == "none":
            return []
        with tempfile.TemporaryDirectory() as folder:
            try:
                kernel.build(Path(folder, kernel.LIBRARY.name), ["-O0"])  # Quicker, and thrown away.
            except kernel.BuildError:
                return [f"{kernel.ZIG_REQUIREMENT}; {HAS_ZIG}"]
        return []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            self.build_for_this_machine(kernel.LIBRARY)
            return
        self.folder = tempfile.TemporaryDirectory()
        if wheel := os.environ.get("FBMODEL_WHEEL"):
            # From tools/wheels, whose wheels are for others. So here a failure is an error.
            platform, zig_target = wheel.split()
            library = Path(self.folder.name, kernel.library_name(platform))
            kernel.compile_library(library, kernel.ZIG, ["-target", zig_target])
        else:
            # What the system's compiler makes keeps no promise of manylinux or musllinux.
            platform = next(tag for tag in platform_tags() if not tag.startswith(("many", "musl")))
            library = Path(self.folder.name, kernel.LIBRARY.name)
            self.build_for_this_machine(library)
        if library.exists():
            build_data["force_include"][str(library)] = f"fbmodel/runtime/kernels/{library.name}"
            build_data.update(tag=f"py3-none-{platform}", pure_python=False)

    def build_for_this_machine(self, library: Path) -> None:
        try:
            if os.environ.get("FBMODEL_KERNELS") == "none":
                library.unlink(missing_ok=True)
                raise kernel.BuildError("FBMODEL_KERNELS is none.")
            kernel.build(library)
        except kernel.BuildError as error:
            self.app.display_warning(
                f"{error}\nfbmodel is built without its kernel. Models still run, but take more memory."
            )
