"""Builds the CPU kernels. Without a working compiler the library installs and runs without them.

An install compiles for this machine's processor only. A wheel that is meant for other machines
needs MASKED_LAYERS_ALL_KERNELS=1.
"""

import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("masked_layers/_kernels/cpu/native")
SOURCES = sorted(NATIVE.glob("primitives/*.cpp"))
SHARED = [NATIVE / "module.cpp", NATIVE / "traversal/slices.cpp"]
UNITS = 4  # that the primitives are compiled in: each unit has to parse all the headers again

# Contraction would let the compiler round differently in two copies of one formula.
FLAGS = ["-std=c++17", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
if "-O" not in os.environ.get("CXXFLAGS", ""):
    FLAGS.append("-O2")  # Python's -O3 builds for longer and gains nothing
# The loops are inlined and vectorised by hand, so these passes of GCC's only cost time.
IDLE_PASSES = ["tree-vrp", "tree-pta", "tree-vectorize", "schedule-insns2", "gcse"]
IDLE_PASSES += ["inline-functions", "inline-small-functions", "partial-inlining"]
AVX2 = ["avx2", "fma", "f16c", "popcnt"]
AVX512 = [*AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq"]

# A module for each instruction set, so that the linker cannot mix their inline functions.
FEATURES = {"avx512": AVX512, "avx2": AVX2} if sysconfig.get_platform().endswith("x86_64") else {}
FEATURES["portable"] = []
if os.environ.get("MASKED_LAYERS_SKIP_KERNELS") == "1":
    FEATURES = {}

HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildKernels(build_ext):
    def build_extensions(self):
        macros = self._macros()
        is_gcc = "__GNUC__" in macros and "__clang__" not in macros
        for extension in self.extensions if is_gcc else ():
            extension.extra_compile_args += [f"-fno-{name}" for name in IDLE_PASSES]
        if os.environ.get("MASKED_LAYERS_ALL_KERNELS") != "1":
            macros = self._macros("-march=native")
            self.extensions = [
                extension
                for extension in self.extensions
                if all(f"__{name.upper()}__" in macros for name in FEATURES[_short(extension)])
            ][:1]
        super().build_extensions()

    def _macros(self, *flags):
        """What the compiler defines under these flags. If it cannot tell, nothing."""
        try:
            command = [self.compiler.compiler_so[0], *flags, "-dM", "-E", "-xc++", "-"]
            return subprocess.run(command, input="", capture_output=True, text=True).stdout.split()
        except (AttributeError, OSError):
            return []

    def build_extension(self, extension):
        """setuptools compiles a module's files one after the other, so this does it first."""
        folder = Path(self.build_temp, _short(extension))
        folder.mkdir(parents=True, exist_ok=True)
        units = [folder / f"unit{number}.cpp" for number in range(UNITS)]
        for number, unit in enumerate(units):
            lines = [f'#include "{path.resolve().as_posix()}"\n' for path in SOURCES[number::UNITS]]
            unit.write_text("".join(lines), encoding="utf-8")

        def compile_unit(source):
            options = {
                "macros": extension.define_macros,
                "extra_postargs": extension.extra_compile_args,
            }
            return self.compiler.compile([str(source)], str(folder), **options)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_unit, [*units, *SHARED]))
        target = self.get_ext_fullpath(extension.name)
        self.compiler.link_shared_object(objects, target, target_lang="c++")


def _short(extension):
    return extension.name.rpartition(".")[2]


setup(
    ext_modules=[
        Extension(
            f"masked_layers._kernels.cpu.{name}",
            [path.as_posix() for path in (*SOURCES, *SHARED)],
            define_macros=[("ML_MODULE_INIT", f"PyInit_{name}")]
            + [("Py_LIMITED_API", "0x030A0000")] * HAS_STABLE_ABI,
            extra_compile_args=FLAGS + [f"-m{feature}" for feature in features],
            py_limited_api=HAS_STABLE_ABI,
            optional=True,
        )
        for name, features in FEATURES.items()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if HAS_STABLE_ABI else {},
)
