"""Builds the kernels in cext/ as ivrasv.kernels.*. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

INCLUDED_FILES = [str(path) for pattern in ("*.h", "*.pxi") for path in Path("cext").glob(pattern)]

# No -march, because simd.h selects the instruction set at run time. No -ffast-math, because
# impossible paths score minus infinity.
COMPILER_FLAGS = ["-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]

setup(
    ext_modules=[
        Extension(
            f"ivrasv.kernels.{source.stem}",
            [str(source)],
            include_dirs=["cext"],
            depends=INCLUDED_FILES,
            extra_compile_args=COMPILER_FLAGS,
        )
        for source in sorted(Path("cext").glob("*.pyx"))
    ]
)
