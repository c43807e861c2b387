"""Compiles the CUDA extension, which links to neither torch nor any CUDA shared library."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).parent / "tools"))
from build_progress import with_progress
from cuda_toolkit import STANDARD, Missing, find_toolkit, named_architectures, named_release

ARCHITECTURES = named_architectures() or ["89", "90a", "100"]
EXTENSION = "te_backend._kernels"
STARTUP_HOOK = "te_backend_startup.pth"


class BuildKernels(build_ext):
    def run(self) -> None:
        library = Path(self.get_ext_fullpath(EXTENSION))
        # pip hides a build's output, so te_backend/ops/extension.py repeats this note.
        note = library.with_name("_kernels.missing")
        note.unlink(missing_ok=True)
        try:
            self.toolkit = find_toolkit()
        except Missing as missing:
            why = f"{missing}, then install te-backend again"
            if named_architectures() != ["none"] and (named_architectures() or named_release()):
                variable = "ARCHITECTURES" if named_architectures() else "CUDA"
                sys.exit(f"error: TE_BACKEND_{variable} asks for kernels, but {why}.")
            print(f"warning: te-backend is built for CPU use only, because {why}.", file=sys.stderr)
            library.unlink(missing_ok=True)  # an earlier build's may not fit these sources
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(why, encoding="utf-8")
            self.extensions = []
        else:
            super().run()

    def build_extension(self, extension: Extension) -> None:
        import pybind11  # a build for CPU use does without it

        toolkit, nvcc = self.toolkit.root, self.toolkit.nvcc
        major, minor = self.toolkit.release
        includes = [*self.toolkit.includes, pybind11.get_include()]
        flags = [
            STANDARD,
            "-O3",
            # Every multiply-add is written out, so that all kernels round alike.
            "--fmad=false",
            # Drivers before R550 cannot unpack kernels that are compressed in this way.
            *(["--compress-mode=size"] if major >= 13 else []),
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            f'-DTE_BACKEND_ARCHITECTURES="{" ".join(ARCHITECTURES)}"',
            *(f"-I{folder}" for folder in includes),
        ]
        objects = Path(self.build_temp, f"cuda_{major}.{minor}", "sm_" + "_".join(ARCHITECTURES))
        objects.mkdir(parents=True, exist_ok=True)

        def compile_one(source: str) -> Path:
            output = objects / f"{'_'.join(Path(source).parts[1:])}.o"
            folders = Path(source).parents
            # Kernels take minutes to compile, and include only from their own folder and above.
            is_for_hopper = folders[0].name.endswith("_sm90")
            is_kernel = Path("csrc/kernels") in folders
            headers = [h for h in extension.depends if not is_kernel or Path(h).parent in folders]
            headers += ["csrc/kernels/grouped_gemm_sm90/instructions.cuh"] * is_for_hopper
            chips = ["90a"] if is_for_hopper else ARCHITECTURES
            targets = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in chips]
            newest = max(map(os.path.getmtime, [source, __file__, *headers]))
            if self.force or not output.exists() or output.stat().st_mtime < newest:
                subprocess.run([nvcc, *flags, *targets, "-c", source, "-o", output], check=True)
            return output

        task = (
            f"compiling the kernels for sm_{', sm_'.join(ARCHITECTURES)} with CUDA {major}.{minor}"
        )
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects_in_turn = pool.map(compile_one, extension.sources)
            compiled = list(with_progress(task, objects_in_turn, len(extension.sources)))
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
    ext_modules=[Extension(EXTENSION, sources("*.cu", "*.cpp"), depends=sources("*.h", "*.cuh"))],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildWithStartupHook},
)
