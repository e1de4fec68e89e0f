"""Transformer Engine's own Python, on a CPU.

`prepared()` installs its pure-Python package into a folder, points it at the CPU, and adds
`kernels.py` in place of its compiled extension. With that folder on `PYTHONPATH`, a process that
imports `transformer_engine` before megaferry and Megatron-Core runs its real modules, autograd
functions, collectives, attention dispatch, state dicts and FusedAdam. `Workbench.run(engine=True)`
and `run_ranks(engine=True)` start such ranks.
"""

import hashlib
import re
import shutil
from functools import cache
from pathlib import Path

from unpacking import unpacked

PACKAGES = ("transformer-engine==2.21.0", "einops", "onnx", "onnx-ir", "onnxscript")
_KERNELS = Path(__file__).with_name("kernels.py")
#: What its source says of the device, and what it is to say instead.
_ON_CPU = {
    r'device\("cuda", [^\n]*current_device\(\)\)': 'device("cpu")',
    r"\btorch\.cuda\.": "torch.cpu_as_cuda.",
    r"""(["'])cuda\1""": r"\1cpu\1",
    r"\.is_cuda\b": ".is_cpu",
    r"\.cuda\(\)": ".cpu()",
    # NCCL lets a transfer be awaited twice, and gloo would then wait for another.
    r"\breq\.wait\(\)": "torch.cpu_as_cuda.wait_once(req)",
    # Where it loads its libraries and its extension.
    r'(?m)^if "NVTE_PROJECT_BUILDING" not in os\.environ.*': "if False:",
    r'(?m)^load_framework_extension\("torch"\)': "import transformer_engine_torch",
    # The launchers of its Triton kernels.
    r"import transformer_engine\.pytorch\.triton\.permutation as": (
        "import transformer_engine_torch as"
    ),
}


def as_published():
    """The package as it is installed without its compiled parts. Importing it raises."""
    return unpacked("engine", PACKAGES)


@cache
def prepared():
    """The folder from which Transformer Engine runs on a CPU."""
    made_from = hashlib.sha256(Path(__file__).read_bytes() + _KERNELS.read_bytes()).hexdigest()
    return unpacked(f"engine-on-cpu-{made_from[:8]}", PACKAGES, _point_at_cpu)


def in_ranks():
    """The entries of `PYTHONPATH` with which every rank has Transformer Engine."""
    return [str(prepared()), str(_KERNELS.with_name("preload"))]


def _point_at_cpu(folder):
    package = folder / "transformer_engine"
    for path in (package / "common/__init__.py", *(package / "pytorch").rglob("*.py")):
        text = path.read_text()
        for pattern, replacement in _ON_CPU.items():
            text = re.sub(pattern, replacement, text)
        # It may be a link into uv's cache.
        path.unlink()
        path.write_text(text)
    shutil.copy(_KERNELS, folder / "transformer_engine_torch.py")
