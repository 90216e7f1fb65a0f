"""Builds the CPU kernels. Without a working compiler the library installs and runs without them."""

import os
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("masked_layers/_kernels/cpu/native")
# Contraction would let the compiler round differently in two copies of one formula.
FLAGS = ["-std=c++17", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
if "-O" not in os.environ.get("CXXFLAGS", ""):
    FLAGS.append("-O2")  # Python's -O3 builds for longer and gains nothing
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mpopcnt"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]

# A module for each instruction set, so that the linker cannot mix their inline functions.
INSTRUCTION_SETS = {"portable": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512}
if os.environ.get("MASKED_LAYERS_SKIP_KERNELS") == "1":
    INSTRUCTION_SETS = {}

setup(
    ext_modules=[
        Extension(
            f"masked_layers._kernels.cpu.{name}",
            [str(NATIVE / f"{name}.cpp")],
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=FLAGS + flags,
            py_limited_api=True,
            optional=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}, "build_ext": {"parallel": 3}},
)
