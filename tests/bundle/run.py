"""Run the GPU tests and the training benchmark without a network, and write one JSON file.

The exit status is 0 if all passed, 3 if the only exceptions were skipped tests, and otherwise 1.
"""

# ruff: noqa: T201

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

BUNDLE = Path(__file__).absolute().parent
ROOT = BUNDLE.parents[1]
TESTS = "tests/training/test_gpu.py"
PYTEST = ["-m", "pytest", "-p", "outcomes", "-p", "no:faulthandler", "-p", "no:cacheprovider"]
#: The benchmark's model and settings. Most CPUs would take minutes for one step in bf16.
ON_GPU = "llama-3.2-1b --profile gpu --set train.seq_len=2048 --set train.global_batch=8"
ON_CPU = "smollm2-135m --set machine.gpus=0 --set train.seq_len=32 --set train.steps=3"
#: Shares of the time: when the tests make way for the benchmark, and when that is ended.
TESTS_END, BENCHMARK_END = 0.70, 0.95
#: Shares after which one test, and one job of its ranks, count as hung.
TEST_PATIENCE, JOB_PATIENCE = 0.35, 0.2
EXIT_STATUS = {"passed": 0, "failed": 1, "incomplete": 3}
DEVICES = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
gpus = map(torch.cuda.get_device_properties, range(count))
gpus = [{"name": g.name, "bytes": g.total_memory} for g in gpus]
print(json.dumps({"gpus": gpus, "cuda": torch.version.cuda}))
"""
_TEXT = 8000


class Stop(Exception):
    """Nothing more can be run."""


class Bundle:
    """One run. `report` holds what is known so far."""

    def __init__(self, scratch, seconds, rehearsal):
        self._started, self._seconds, self._rehearsal = time.monotonic(), seconds, rehearsal
        self._scratch, self._site = scratch, scratch / "site"
        self._cores = len(os.sched_getaffinity(0))
        self.interrupted = False
        self.report = {
            "format": 1,
            "ran_on": "a CPU, as a rehearsal: nothing here ran on a GPU" if rehearsal else None,
            "rehearsal": rehearsal,
            "verdict": "failed",
            "error": None,
            "seconds": 0,
            "counts": {},
            "device": None,
            "benchmark": {"outcome": "not run"},
            "tests": {},
            "versions": {"python": platform.python_version(), "glibc": platform.libc_ver()[1]},
        }

    def run(self):
        self._install()
        self._find_device()
        # A benchmark beside the tests would measure them too, so it comes after them.
        try:
            self._test()
        finally:
            self._benchmark()

    def conclude(self):
        report = self.report
        counts = Counter(test["outcome"] for test in report["tests"].values())
        outcomes = {*counts, report["benchmark"]["outcome"]}
        if counts["passed"] and not report["error"] and outcomes <= {"passed", "skipped"}:
            report["verdict"] = "incomplete" if counts["skipped"] else "passed"
        report |= {"counts": dict(counts), "seconds": round(time.monotonic() - self._started, 1)}

    def _install(self):
        """Unpack the wheels, and link the working tree in as the package."""
        if not (wheels := sorted(BUNDLE.glob("*.whl"))):
            raise Stop(f"{BUNDLE} has no wheels. Run the copy that `make gpu-bundle` makes.")
        # Not with pip, which in a rehearsal would refuse those for a newer glibc.
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(self._site)
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())
        (self._site / "megaferry").mkdir()
        for package, folder in project["tool"]["setuptools"]["package-dir"].items():
            self._site.joinpath(*package.split(".")).symlink_to(ROOT / folder)
        versions = self.report["versions"]
        versions["megaferry"] = project["project"]["version"]
        for found in distributions(path=[str(self._site), *sys.path]):
            versions.setdefault(str(found.name).lower().replace("_", "-"), found.version)

    def _find_device(self):
        status, output, log = self._python("device", ["-c", DEVICES], TESTS_END)
        if status != 0:
            raise Stop(f"torch could not list the GPUs: {_ending(status)}\n{log}")
        device = self.report["device"] = json.loads(output) | {"cores": self._cores}
        if not self._rehearsal:
            if not device["gpus"]:
                raise Stop(f"torch finds no GPU. To run on a CPU, add --rehearsal.\n{log}")
            self.report["ran_on"] = device["gpus"][0]["name"]

    def _test(self):
        status, output, log = self._python("list", [*PYTEST, "--co", "-q", TESTS], TESTS_END)
        groups = defaultdict(list)
        for told in self._told("list"):
            groups[told["group"]].append(told["test"])
            self.report["tests"][told["test"]] = {"outcome": "not run"}
        if status != 0:
            raise Stop(f"pytest could not list the tests: {_ending(status)}\n{output}{log}")
        with ThreadPoolExecutor(max(1, self._cores - 1)) as pool:
            list(pool.map(self._test_group, groups, groups.values()))

    def _test_group(self, group, names):
        """Run these in one process, and the rest in another whenever a test takes it down."""
        tests = self.report["tests"]
        while names:
            label = f"{group}-{len(names)}"
            status, output, log = self._python(label, [*PYTEST, "--tb=short", *names], TESTS_END)
            for told in self._told(label):
                tests[told.pop("test")] = told
            for name in names:
                if tests[name]["outcome"] == "unfinished":
                    tests[name] = {"outcome": "failed", "text": f"{_ending(status)}\n{log}"}
            left = [name for name in names if tests[name]["outcome"] == "not run"]
            if status is None or left == names:
                for name in left:
                    tests[name]["text"] = _ending(status) + (f"\n{output}{log}" if status else "")
                break
            names = left
        print(f"{time.monotonic() - self._started:4.0f} s: {group} has ended", flush=True)

    def _benchmark(self):
        command = f"benchmarks/training.py --random {ON_CPU if self._rehearsal else ON_GPU}"
        status, output, log = self._python("benchmark", command.split(), BENCHMARK_END)
        found = self.report["benchmark"] = {"outcome": "failed", "command": command}
        with suppress(ValueError):
            # JSON has no NaN.
            found["figures"] = json.loads(output, parse_constant=str)
        if status == 0 and "figures" in found:
            found["outcome"] = "passed"
        else:
            found["text"] = f"{_ending(status)}\n{log}"

    def _python(self, label, arguments, share):
        """Return the exit status, or `None` if this share of the time ran out, and the output."""
        deadline = self._started + share * self._seconds

        def in_time():
            return time.monotonic() < deadline and not self.interrupted

        if not in_time():
            return None, "", ""
        output, log = (self._scratch / f"{label}.{kind}" for kind in ("out", "log"))
        with output.open("wb") as stdout, log.open("wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=self._environment(label),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        while (status := process.poll()) is None and in_time():
            time.sleep(0.1)
        if status is None:
            # pytest then logs where it was. Ranks die with the process that started them.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return status, *(file.read_text(errors="replace")[-_TEXT:] for file in (output, log))

    def _environment(self, label):
        (temporary := self._scratch / label).mkdir()
        return os.environ | {
            "PYTHONPATH": os.pathsep.join([str(self._site), str(ROOT / "tests" / "bundle")]),
            # The machine's packages may have no bytecode, and no right to write it.
            "PYTHONPYCACHEPREFIX": str(self._scratch / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "",
            "TMPDIR": str(temporary),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            # The processes share what they compile, and start no pool of compilers each.
            "TORCHINDUCTOR_CACHE_DIR": str(self._scratch / "inductor"),
            "TRITON_CACHE_DIR": str(self._scratch / "triton"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "MEGAFERRY_HOME": str(temporary / "home"),
            "MEGAFERRY_OUTCOMES": str(self._scratch / f"{label}.jsonl"),
            "MEGAFERRY_TEST_SECONDS": str(TEST_PATIENCE * self._seconds),
            "MEGAFERRY_JOB_SECONDS": str(JOB_PATIENCE * self._seconds),
            "MEGAFERRY_REHEARSAL": "1" if self._rehearsal else "",
            **({"CUDA_VISIBLE_DEVICES": ""} if self._rehearsal else {}),
        }

    def _told(self, label):
        file = self._scratch / f"{label}.jsonl"
        # What follows the last newline was cut off.
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line, parse_constant=str) for line in lines]


def _ending(status):
    if status is None:
        return "the time ran out, or the run was interrupted"
    return f"its process ended with status {status}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="the file to write")
    parser.add_argument("--rehearsal", action="store_true", help="run on a CPU, and say so")
    parser.add_argument("--minutes", type=float, default=9, help="the deadline (default: 9)")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as scratch:
        bundle = Bundle(Path(scratch), 60 * given.minutes, given.rehearsal)
        report = bundle.report

        def interrupt(number, _frame):
            bundle.interrupted, report["error"] = True, f"ended by {signal.Signals(number).name}"

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, interrupt)
        try:
            # Now too, so that a bad path is found first and no earlier result is left standing.
            given.json.write_text(json.dumps(report | {"error": "it has not ended"}))
        except OSError as error:
            parser.error(f"cannot write {given.json}: {error.strerror}")
        try:
            bundle.run()
        except Exception as error:
            report["error"] = str(error) if isinstance(error, Stop) else repr(error)
        bundle.conclude()
        given.json.write_text(json.dumps(report, indent=1) + "\n")
    for name, test in report["tests"].items():
        if test["outcome"] != "passed":
            print(f"{test['outcome']}: {name}")
    if report["error"]:
        print(f"error: {report['error']}")
    print(f"tests: {report['counts']}; benchmark: {report['benchmark']['outcome']}")
    print(f"{report['verdict']} after {report['seconds']} s, on {report['ran_on'] or 'no GPU'}")
    return EXIT_STATUS[report["verdict"]]


if __name__ == "__main__":
    sys.exit(main())
