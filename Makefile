# `run` and `test` do all the set-up. Nothing is installed outside this folder.
BIN := .venv/bin
# A uv on PATH may be a pyenv shim that fails under this folder's .python-version, so try it first.
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
INSTALLED := .venv/.installed
MACHINE := build/gpu-machine
FUZZ_SECONDS := 600
HALVES = $(MAKE) --no-print-directory --keep-going --jobs=2 --output-sync test-jobs test-libraries

.PHONY: run test test-jobs test-libraries test-full test-gpu gpu-bundle gpu-rehearsal fuzz lint format docs install

run: install
	$(BIN)/megaferry migrate HuggingFaceTB/SmolLM2-135M

test: lint
	$(HALVES) MARKS="not slow"

test-full: lint
	$(HALVES) MARKS=

# The two halves of the tests, which take about equally long.
test-jobs:
	$(BIN)/pytest -m "$(MARKS)" tests/training tests/flows

test-libraries:
	$(BIN)/pytest -m "$(MARKS)" --ignore=tests/training --ignore=tests/flows

test-gpu: install
	$(BIN)/pytest -m gpu
	for shape in llama-3.2-1b qwen3-30b-a3b-3-layers; do \
		$(BIN)/python benchmarks/training.py --random $$shape --profile gpu --set train.seq_len=2048 \
			--set train.global_batch=8 --sides megatron-compiled fsdp2-compiled plain-compiled || exit; done

gpu-bundle: install
	$(BIN)/python tests/bundle/gather.py $(UV) tool run --python $(BIN)/python pip

# Status 3 says that nothing failed, and that tests were skipped, as they are on the GPU machine.
gpu-rehearsal: gpu-bundle $(MACHINE)/.installed
	$(MACHINE)/bin/python dist/gpu-bundle/run.py --rehearsal --minutes 90 build/gpu-rehearsal.json \
		|| test $$? = 3

# `sync` removes whatever is not listed, and `check` fails if that was needed.
$(MACHINE)/.installed: tests/bundle/machine.txt | $(INSTALLED)
	$(UV) venv --quiet --clear --python $(BIN)/python $(MACHINE)
	$(UV) pip install --quiet --python $(MACHINE) --exclude-newer 2026-11-17 --requirement $<
	$(UV) pip sync --quiet --python $(MACHINE) $<
	$(UV) pip check --quiet --python $(MACHINE)
	touch $@

fuzz: install
	$(UV) pip install --quiet --python .venv --target build/atheris atheris
	for parser in pickle metadata zip safetensors idx; do \
		PYTHONPATH=build/atheris $(BIN)/python tests/fuzzing/fuzz.py $$parser $(FUZZ_SECONDS) || exit; done
	! find build/fuzzing -maxdepth 2 -type f | grep .

lint: install
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/lint-imports
	$(BIN)/pyright

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: install
	$(BIN)/python tests/doc_tables.py

install: $(INSTALLED)

# `uv pip`, unlike `uv sync`, picks the newest nvidia-resiliency-ext that this machine's glibc runs.
$(INSTALLED): pyproject.toml | $(filter .tools/%,$(UV))
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --editable . --group dev
	$(BIN)/python -m compileall -q bridge cli common flows porting profiles tasks training validation
	touch $@

# From outside this folder, where .python-version does not switch pyenv's shims.
.tools/bin/uv:
	cd / && { python3 -m pip install --quiet --target "$(CURDIR)/.tools" uv \
		|| { python3 -m venv "$(CURDIR)/.tools" && "$(CURDIR)/.tools/bin/pip" install --quiet uv; }; }
