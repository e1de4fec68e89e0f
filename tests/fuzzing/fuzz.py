"""Fuzz one parser with atheris: `fuzz.py PARSER SECONDS`. Findings go to `build/fuzzing/PARSER`."""

import sys
import tempfile
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["megaferry"]):
    from parsers import PARSERS

    from megaferry.profiles import InputError


def main(name, seconds):
    parse, sound_files = PARSERS[name]
    results = Path("build/fuzzing", name)
    (corpus := results / "corpus").mkdir(parents=True, exist_ok=True)
    for number, content in enumerate(sound_files()):
        (corpus / f"sound-{number}").write_bytes(content)
    scratch = tempfile.TemporaryDirectory(dir="/dev/shm")

    def attempt(content):
        try:
            parse(Path(scratch.name), content)
        except InputError as error:
            str(error)
        except Exception as error:  # One input is kept for each place, and the search goes on.
            frames = traceback.extract_tb(error.__traceback__)
            last = next(f for f in reversed(frames) if "site-packages" not in f.filename)
            found = results / f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
            if not found.exists():
                found.write_bytes(content)

    limits = [f"-max_total_time={seconds}", "-rss_limit_mb=2048", "-timeout=5", "-max_len=8192"]
    options = [*limits, "-seed=1", f"-artifact_prefix={results}/", str(corpus)]
    atheris.Setup([sys.argv[0], *options], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
