"""Make a corpus and an empty target."""

from pathlib import Path

build = Path(__file__).parent / "build"
(build / "target").mkdir(parents=True, exist_ok=True)
(build / "corpus.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(500)))
