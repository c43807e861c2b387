"""Compiles the CUDA extension, which links to neither torch nor any CUDA shared library."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ARCHITECTURES = os.environ.get("TE_BACKEND_ARCHITECTURES", "89 90a 100").split()
STARTUP_HOOK = "te_backend_startup.pth"


def cuda_folder(holding: str) -> Path:
    """The first CUDA tree with this file: pip's packages, then CUDA_HOME, then the nvcc on PATH."""
    trees = [Path(entry, "nvidia", "cu13") for entry in sys.path]
    trees.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    if nvcc := shutil.which("nvcc"):
        trees.append(Path(nvcc).resolve().parents[1])
    for tree in trees:
        if (tree / holding).exists():
            return tree
    sys.exit(
        f"te-backend needs {holding} from CUDA 13.0 to build. Let pip fetch it (leave out "
        "--no-build-isolation), or set CUDA_HOME to a CUDA toolkit."
    )


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        toolkit = cuda_folder("bin/nvcc")
        nvcc = toolkit / "bin" / "nvcc"
        includes = [
            toolkit / "include",
            cuda_folder("include/cublasLt.h") / "include",
            pybind11.get_include(),
            sysconfig.get_path("include"),
        ]
        flags = [
            "-std=c++17",
            "-O3",
            # Every multiply-add is written out, so that all kernels round alike.
            "--fmad=false",
            "--compress-mode=size",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            f'-DTE_BACKEND_ARCHITECTURES="{" ".join(ARCHITECTURES)}"',
            *(f"-I{folder}" for folder in includes),
        ]
        objects = Path(self.build_temp, "sm_" + "_".join(ARCHITECTURES))
        objects.mkdir(parents=True, exist_ok=True)

        def compile_one(source: str) -> Path:
            output = objects / f"{'_'.join(Path(source).parts[1:])}.o"
            folders = Path(source).parents
            # Kernels take minutes to compile, and include only from their own folder and above.
            is_kernel = Path("csrc/kernels") in folders
            headers = [h for h in extension.depends if not is_kernel or Path(h).parent in folders]
            chips = ["90a"] if folders[0].name == "hopper" else ARCHITECTURES
            targets = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in chips]
            newest = max(map(os.path.getmtime, [source, __file__, *headers]))
            if self.force or not output.exists() or output.stat().st_mtime < newest:
                print(f"compiling {source}", flush=True)
                subprocess.run([nvcc, *flags, *targets, "-c", source, "-o", output], check=True)
            return output

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            compiled = list(pool.map(compile_one, extension.sources))
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        link = [nvcc, "-shared", "-cudart=static", f"-L{toolkit}/lib", "-Xlinker=--strip-all"]
        subprocess.run([*link, *compiled, "-ldl", "-o", library], check=True)


class BuildWithStartupHook(build_py):
    """Puts the .pth file beside the packages, in editable installs too."""

    def run(self) -> None:
        super().run()
        editable_root = self.get_finalized_command("install").install_lib
        self.copy_file(STARTUP_HOOK, editable_root if self.editable_mode else self.build_lib)


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").rglob(pattern))


setup(
    ext_modules=[
        Extension("te_backend._kernels", sources("*.cu", "*.cpp"), depends=sources("*.h", "*.cuh"))
    ],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildWithStartupHook},
)
