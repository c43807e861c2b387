"""Adds the start-up hook, and on a machine for GPUs compiles the kernels of ../csrc."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

HERE = Path(__file__).resolve().parent
CSRC = HERE.parent / "csrc"
sys.path[:0] = str(HERE / "src"), str(HERE.parent / "tools")

from _te_backend_jax_startup import is_set  # noqa: E402

SWITCH = "TE_BACKEND_JAX_KERNELS"
# XLA runs handlers that were built with older headers than its own, but none with newer ones.
OLDEST_HEADERS = "jaxlib==0.7.1"  # the first with a wheel for Python 3.14


def wants_kernels() -> bool:
    if is_set(SWITCH) and sys.version_info < (3, 11):
        sys.exit(
            f"error: {SWITCH} asks for kernels, but they need JAX 0.7.1 or newer, and so "
            f"Python 3.11 or newer. Use a newer Python, or unset {SWITCH} to install plain JAX."
        )
    if os.environ.get(SWITCH):
        return is_set(SWITCH)
    is_for_gpus = shutil.which("nvidia-smi") or shutil.which("nvcc")
    return bool(is_for_gpus) and CSRC.is_dir() and (3, 11) <= sys.version_info < (3, 15)


class BuildHandlers(build_ext):
    def run(self) -> None:
        from cuda_toolkit import Missing, find_toolkit

        try:
            if not (jaxlib := importlib.util.find_spec("jaxlib")):
                raise Missing("JAX was not installed. Install it")
            self.headers, self.toolkit = Path(jaxlib.origin).with_name("include"), find_toolkit()
        except Missing as missing:
            if is_set(SWITCH):
                sys.exit(f"error: {SWITCH} asks for kernels, but {missing}.")
            print(f"warning: the kernels are left out, because {missing}.", file=sys.stderr)
            self.extensions = []
        else:
            super().run()

    def build_extension(self, extension: Extension) -> None:
        from build_progress import terminal_logger

        terminal_logger().info("compiling the JAX kernels for sm_90a")
        toolkit = self.toolkit
        includes = [*toolkit.includes, CSRC, self.headers]
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        flags = [
            "-std=c++17",
            "-O3",
            "--fmad=false",  # as on the torch side, so that both round alike
            "-gencode=arch=compute_90a,code=sm_90a",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            "-shared",
            "-cudart=static",
            f"-L{toolkit.root}/lib",
            "-Xlinker=--no-undefined",
            *(f"-I{folder}" for folder in includes),
        ]
        sources = [*extension.sources, CSRC / "kernels/cast.cu", CSRC / "kernels/gemm.cpp"]
        if subprocess.run([toolkit.nvcc, *flags, *sources, "-ldl", "-o", library]).returncode:
            library.unlink(missing_ok=True)  # An earlier build's would be installed in its place.
            if not extension.optional:
                sys.exit(f"error: {SWITCH} asks for kernels, but they did not compile.")
            print("warning: the kernels are left out, as they did not compile.", file=sys.stderr)


class BuildWithStartupHook(build_py):
    """Puts the .pth file beside the package, in editable installs too."""

    def run(self) -> None:
        super().run()
        editable_root = self.get_finalized_command("install").install_lib
        root = editable_root if self.editable_mode else self.build_lib
        self.copy_file("te_backend_jax_startup.pth", root)


def kernel_settings() -> dict[str, list]:
    from cuda_toolkit import requirements

    handlers = Extension("te_backend_jax._handlers", ["handlers.cpp"], optional=not is_set(SWITCH))
    return dict(ext_modules=[handlers], setup_requires=[OLDEST_HEADERS, *requirements()])


setup(
    cmdclass={"build_ext": BuildHandlers, "build_py": BuildWithStartupHook},
    **kernel_settings() if wants_kernels() else {},
)
