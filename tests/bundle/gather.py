"""Gather the bundle: the wheels that the GPU machine lacks, and the script that runs there.

python tests/bundle/gather.py PIP...
"""

import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
BUNDLE = HERE.parents[1] / "dist" / "gpu-bundle"
LIMIT = 60 << 20
# pip matches a platform exactly, so each glibc up to the machine's is named.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 40))]


def listed(file):
    return [line for line in (HERE / file).read_text().splitlines() if line and line[0] != "#"]


def check_size(folder):
    if (size := sum(file.stat().st_size for file in folder.iterdir())) >= LIMIT:
        shutil.rmtree(folder)
        sys.exit(
            f"error: the bundle has {size / 2**20:.1f} MiB, and must stay under {LIMIT >> 20}\n"
            f"  Take a package out of {HERE / 'wheels.txt'}."
        )
    return size


def gather(pip):
    wanted = [line if "==" in line else f"{line}=={version(line)}" for line in listed("wheels.txt")]
    if BUNDLE.exists():
        shutil.rmtree(BUNDLE)
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([*pip, "download", *options, "--dest", BUNDLE, *wanted], check=True)
    shutil.copy(HERE / "run.py", BUNDLE)
    print(f"{BUNDLE}: {len(wanted)} wheels, {check_size(BUNDLE) / 2**20:.1f} MiB")  # noqa: T201


if __name__ == "__main__":
    gather(sys.argv[1:])
