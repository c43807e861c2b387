"""Adds the start-up hook, and with TE_BACKEND_JAX_KERNELS=1 compiles the kernels of ../csrc."""

import importlib.util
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


class BuildHandlers(build_ext):
    def build_extension(self, extension: Extension) -> None:
        from cuda_toolkit import Missing, find_toolkit

        # XLA's interface changes between releases, so its headers must be those of the user's JAX.
        if not (jaxlib := importlib.util.find_spec("jaxlib")):
            sys.exit(
                "error: the kernels need JAX's headers; install JAX and use --no-build-isolation"
            )
        try:
            toolkit = find_toolkit()
        except Missing as missing:
            cause = str(missing).partition(". Let pip fetch")[0]
            sys.exit(f"error: the kernels need g++, CUDA 13 and its cuBLAS headers, but {cause}")
        includes = [*toolkit.includes, CSRC, Path(jaxlib.origin).with_name("include")]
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
        subprocess.run([toolkit.nvcc, *flags, *sources, "-ldl", "-o", library], check=True)


class BuildWithStartupHook(build_py):
    """Puts the .pth file beside the package, in editable installs too."""

    def run(self) -> None:
        super().run()
        editable_root = self.get_finalized_command("install").install_lib
        root = editable_root if self.editable_mode else self.build_lib
        self.copy_file("te_backend_jax_startup.pth", root)


handlers = Extension("te_backend_jax._handlers", ["handlers.cpp"])
setup(
    ext_modules=[handlers] if is_set("TE_BACKEND_JAX_KERNELS") else [],
    cmdclass={"build_ext": BuildHandlers, "build_py": BuildWithStartupHook},
)
