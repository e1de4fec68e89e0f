"""Run the verification gates in a process that has Transformer Engine."""

import json
import sys
from pathlib import Path

from transformer_engine.pytorch import Linear

from megaferry.training.launch.process import as_rank
from verifying import statuses, verified

if __name__ == "__main__":
    workspace, calls = Path(sys.argv[1]), []
    # Not every family has a fused norm, but each has a plain linear.
    forward = Linear.forward
    Linear.forward = lambda *a, **k: calls.append(1) or forward(*a, **k)
    results = {}
    with as_rank(workspace):
        for name, arguments in json.loads((workspace / "cases.json").read_text()).items():
            calls.clear()
            evidence = verified(*arguments)
            places = [
                case.location.layer for case in evidence.failed_cases if case.gate == "logits"
            ]
            results[name] = statuses(evidence) | {
                "summary": evidence.summary,
                "used_engine": bool(calls),
                "layers": places,
            }
    (workspace / "results.json").write_text(json.dumps(results))
