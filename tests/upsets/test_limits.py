"""Past each limit comes a quick refusal that names it, in a process capped at 2 GiB."""

import gzip
import json
import os
import shutil

import pytest

from megaferry.bridge import AutoBridge
from megaferry.common import limits
from tiny import edit_config

# Beyond what the imports have taken, of which most is only address space.
CAPPED = """
import psutil, resource
most = psutil.Process().memory_info().data + (2 << 30)
resource.setrlimit(resource.RLIMIT_DATA, (most, most))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
"""
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)
)
YAML = {
    "aliases": (ALIASES, limits.YAML_VALUES),
    "merges": (MERGES, limits.YAML_VALUES),
    "itself": ("megatron: &a {b: *a}", limits.YAML_VALUES),
    "deep": ("a: " + "[" * 100_000, limits.NESTING),
    "deep by aliases": (
        "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200)),
        limits.NESTING,
    ),
    "long": ("#" * 2_000_000, limits.YAML_BYTES),
}
EXPERTS = {"model_type": "mixtral", "architectures": None}
CONFIGS = [
    (
        EXPERTS | {"num_hidden_layers": 4096, "num_local_experts": 4096, "num_attention_heads": 2},
        limits.ALL_EXPERTS,
    ),
    (EXPERTS | {"num_local_experts": 5000}, limits.EXPERTS),
    ({"num_attention_heads": 2**30, "num_key_value_heads": 2**30}, limits.ALL_HEADS),
    ({"num_hidden_layers": 10**9}, limits.LAYERS),
    ({"vocab_size": 2**40}, limits.WIDTH),
    ({"notes": "x" * (17 << 20)}, limits.CONFIG_BYTES),
    ({"notes": json.loads("[" * 300 + "]" * 300)}, limits.NESTING),
]
SETTINGS = {
    "train.global_batch=1000000000": limits.STEP_TOKENS,
    "machine.nodes=1000000000": limits.RANKS,
    "convert.workers=1000000": limits.WORKERS,
    "lora.rank=1000000": limits.ADAPTER_RANK,
    "data.weights=[1, 1e-12]": limits.BLEND_RATIO,
}
TURN = {"role": "user", "content": "Hi"}
ROWS = {
    "a.jsonl": ('{"text": ' + "[" * 100_000, limits.NESTING),
    "a.json": ('[{"text": ' + "[" * 100_000, limits.NESTING),
    "b.jsonl": ('{"text": "a", "more": ' + "[" * 300 + "]" * 300 + "}", limits.NESTING),
    "a.csv": ("messages\n" + "[" * 100_000, limits.NESTING),
    "c.jsonl": (json.dumps({"messages": [TURN] * 3000}), limits.MESSAGES),
}


@pytest.fixture
def refused(warm):
    def check(limit, *command):
        ran = warm(*command, before=CAPPED)
        ran.assert_refused(f"{limit.what}: above the limit of {limit.most:,}")

    return check


@pytest.fixture
def model(jobs, tmp_path):
    return shutil.copytree(jobs.source, tmp_path / "model")


@pytest.mark.parametrize("name", YAML)
def test_yaml_of_every_purpose(refused, model, tmp_path, name):
    text, limit = YAML[name]
    (file := tmp_path / "a.yaml").write_text(text)
    refused(limit, "inspect", model, "--profile", file)
    refused(limit, "inspect", model, "--set", f"megatron={text}")
    refused(limit, "port", file)
    refused(limit, "nightly", "--matrix", file)
    checkpoint = AutoBridge.import_ckpt(model, tmp_path / "ckpt")
    shutil.copy(file, checkpoint / "release/run_config.yaml")
    refused(limit, "export", checkpoint, tmp_path / "hf")


def test_a_matrix(refused, tmp_path):
    many = {"models": ["a/b"] * 999, "layouts": [{}] * 999}
    (file := tmp_path / "a.yaml").write_text(json.dumps(many))
    refused(limits.CELLS, "nightly", "--matrix", file)


@pytest.mark.parametrize("number", range(len(CONFIGS)))
def test_a_config(refused, model, number):
    changes, limit = CONFIGS[number]
    edit_config(model, **changes)
    refused(limit, "inspect", model)


def test_a_checkpoints_own_config(refused, model, tmp_path):
    file = AutoBridge.import_ckpt(model, tmp_path / "ckpt") / "release/run_config.yaml"
    file.write_text(file.read_text().replace("num_layers: 1\n", "num_layers: 1000000000\n"))
    refused(limits.LAYERS, "export", tmp_path / "ckpt", tmp_path / "hf")


@pytest.mark.parametrize(
    ("name", "limit"),
    [("tokenizer.json", limits.ASSET_BYTES), ("model.safetensors.index.json", limits.HEADER_BYTES)],
)
def test_a_models_other_files(refused, model, tmp_path, name, limit):
    (model / name).touch()
    os.truncate(model / name, 8 << 30)
    if "index" in name:
        (model / "model.safetensors").unlink()
    refused(limit, "import", model, tmp_path / "ckpt")


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting(refused, model, setting):
    refused(SETTINGS[setting], "train", model, "--set", setting)


@pytest.mark.parametrize("name", ROWS)
def test_a_row(refused, model, tmp_path, name):
    text, limit = ROWS[name]
    (tmp_path / name).write_text(text)
    refused(limit, "data", model, f"--set=data.path={tmp_path / name}")


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "txt"])
def test_a_line_of_eight_gigabytes(refused, model, tmp_path, kind):
    members = [gzip.compress(b'{"text": "'), *[gzip.compress(b"a" * (8 << 20))] * 1000]
    (file := tmp_path / f"a.{kind}.gz").write_bytes(b"".join(members))
    refused(limits.ROW_CHARACTERS, "data", model, f"--set=data.path={file}")


def test_a_template(refused, model, tmp_path):
    (file := tmp_path / "a.jinja").write_text(" " * 2_000_000)
    refused(limits.TEMPLATE_BYTES, "data", model, f"--set=data.chat_template={file}")


@pytest.mark.slow
def test_a_row_of_fifty_megabytes_is_tokenized_under_the_cap(warm, model, tmp_path):
    (file := tmp_path / "a.jsonl").write_text(json.dumps({"text": "Call me Ishmael. " * 3_000_000}))
    patient = CAPPED.replace("20, 20", "600, 600")
    ran = warm("data", model, f"--set=data.path={file}", "--show=0", before=patient)
    assert ran.json["counts"]["tokens"] == 51_000_001
