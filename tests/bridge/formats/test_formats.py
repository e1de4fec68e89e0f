"""Our readers and writers, against torch's and safetensors' own, and on damaged files."""

import io
import json
import os
import pickle
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from megaferry.bridge import AutoBridge
from megaferry.bridge.boxes import locate, shape_of, whole
from megaferry.bridge.formats import chunks, files, safetensors, torch_dist, torch_file
from megaferry.bridge.formats.chunks import ChunkStore
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.model.live import to_torch
from megaferry.bridge.tensors import DTYPES, TensorInfo, read
from megaferry.profiles import InputError
from strategies import boxes_in, chunkings, shapes
from tiny import assert_same_tensors, save_tiny, tensors_in

dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn])


def random(shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def assert_reads_box(store, tensor, box):
    expected = tensor[locate(box, whole(tensor.shape))]
    assert_same_tensors({"x": to_torch(read(store, "x", box))}, {"x": expected})


@given(st.data(), shapes, dtypes)
def test_any_box_of_a_safetensors_file_is_read(data, shape, dtype):
    tensor = random(shape, dtype)
    with tempfile.TemporaryDirectory() as folder:
        save_file({"before": torch.ones(3), "x": tensor}, path := Path(folder) / "x.safetensors")
        assert_reads_box(
            ChunkStore(safetensors.read_file(path)), tensor, data.draw(boxes_in(shape))
        )


@given(st.data(), shapes, dtypes, st.booleans())
def test_any_box_is_read_however_torch_cut_the_tensor(data, shape, dtype, small_windows):
    tensor, boxes = random(shape, dtype), data.draw(chunkings(shape))
    content, placed, described = io.BytesIO(), {}, []
    for box in boxes:
        start, offsets = content.tell(), torch.Size(axis.start for axis in box)
        # A view, so that the chunk has an offset and strides of its own.
        torch.save(tensor[locate(box, whole(shape))], content)
        placed[MetadataIndex("x", offsets)] = _StorageInfo(
            "0.distcp", start, content.tell() - start
        )
        described.append(ChunkStorageMetadata(offsets, torch.Size(shape_of(box))))
    entry = TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), described)
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "_WINDOW_BYTES", 16 if small_windows else 1 << 20)
        folder = Path(name)
        (folder / "0.distcp").write_bytes(content.getvalue())
        (folder / ".metadata").write_bytes(
            pickle.dumps(Metadata({"x": entry}, storage_data=placed))
        )
        store = ChunkStore(torch_dist.read_folder(folder).tensors)
        assert_reads_box(store, tensor, data.draw(boxes_in(shape)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_loads_our_frame(dtype):
    tensor = torch.arange(1, 7).view(2, 3).float().to(getattr(torch, dtype))
    payload = tensor.view(torch.uint8).numpy().tobytes()
    head, tail = torch_file.frame("archive", TensorInfo(dtype, (2, 3)), zlib.crc32(payload))
    loaded = torch.load(io.BytesIO(head + payload + tail), weights_only=True)
    assert_same_tensors({"x": loaded}, {"x": tensor})


def test_torch_loads_our_checkpoint_with_each_expert_in_its_place(tmp_path):
    source = save_tiny(tmp_path / "source", "mixtral")
    AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    state = {"decoder.layers.mlp.experts.experts.linear_fc2.weight": torch.empty(4, 4, 64, 96)}
    dcp.load(state, checkpoint_id=tmp_path / "ckpt" / "release", no_dist=True)
    (stacked,) = state.values()
    assert torch.equal(
        stacked[2, 3], tensors_in(source)["model.layers.2.block_sparse_moe.experts.3.w2.weight"]
    )


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A model so small that most of its bytes are headers, and its checkpoint."""
    folder = tmp_path_factory.mktemp("small")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "head_dim": 2, "vocab_size": 5}
    save_tiny(folder / "source", num_hidden_layers=2, **sizes)
    AutoBridge.import_ckpt(folder / "source", folder / "ckpt")
    return folder


def damage(data, content):
    place = data.draw(st.integers(0, 10**9)) * 7919 % len(content)
    if data.draw(st.integers(0, 4)) == 0:
        return content[:place]
    return (
        content[:place]
        + bytes([content[place] ^ 1 << data.draw(st.integers(0, 7))])
        + content[place + 1 :]
    )


@settings(max_examples=300)
@given(
    st.data(),
    st.sampled_from([".metadata", "__0_0.distcp", "megaferry/record.json", "run_config.yaml"]),
)
def test_damaged_checkpoint_is_refused_or_exports_the_same(small, data, name):
    path = small / "ckpt" / "release" / name
    intact = path.read_bytes()
    try:
        path.write_bytes(damage(data, intact))
        with suppress(InputError):
            exported = AutoBridge.from_megatron(small / "ckpt").save_hf_pretrained(
                small / "out", force=True
            )
            assert_same_tensors(tensors_in(exported), tensors_in(small / "source"))
    finally:
        path.write_bytes(intact)


@settings(max_examples=200)
@given(st.data())
def test_damaged_safetensors_header_is_refused_or_harmless(small, data):
    path = small / "source" / "model.safetensors"
    intact, expected = path.read_bytes(), {k: v.clone() for k, v in tensors_in(path.parent).items()}
    end = 8 + int.from_bytes(intact[:8], "little")
    try:
        path.write_bytes(damage(data, intact[:end]) + intact[end:])
        with suppress(InputError):
            checkpoint = AutoBridge.import_ckpt(path.parent, small / "again", force=True)
            exported = AutoBridge.from_megatron(checkpoint).save_hf_pretrained(
                small / "out", force=True
            )
            assert_same_tensors(tensors_in(exported), expected)
    finally:
        path.write_bytes(intact)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "file", [".metadata", "common.pt", "pytorch_model.bin", "model_optim_rng.pt"]
)
def test_pickled_code_never_runs(file, llama, tmp_path):
    checkpoint, marker = (
        AutoBridge.import_ckpt(llama, tmp_path / "ckpt") / "release",
        tmp_path / "ran",
    )
    opened = lambda: open_checkpoint(checkpoint)  # noqa: E731
    if file == ".metadata":
        (checkpoint / file).write_bytes(pickle.dumps(MakesFolder(marker)))
    elif file == "pytorch_model.bin":
        (llama / "model.safetensors").unlink()
        torch.save({"weight": MakesFolder(marker)}, llama / file)
        opened = lambda: AutoBridge.import_ckpt(llama, tmp_path / "other")  # noqa: E731
    else:
        folder = checkpoint if file == "common.pt" else checkpoint / "mp_rank_00"
        folder.mkdir(exist_ok=True)
        torch.save({"args": MakesFolder(marker)}, folder / file)
    with pytest.raises(InputError, match="mkdir, which is not on the allow-list"):
        opened()
    assert not marker.exists()


@pytest.mark.parametrize("name", ["../outside", "/outside", "a/../../outside"])
def test_file_names_cannot_leave_the_folder(name, llama, tmp_path):
    folder = AutoBridge.import_ckpt(llama, tmp_path / "ckpt") / "release"
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    next(iter(metadata.storage_data.values())).relative_path = name
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match="outside its folder"):
        open_checkpoint(folder)

    (llama / "model.safetensors").rename(tmp_path / "outside")
    (llama / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": name}}))
    with pytest.raises(InputError, match="outside its folder"):
        AutoBridge.import_ckpt(llama, tmp_path / "other")


def test_oversized_headers_are_refused_unread(tmp_path):
    path = tmp_path / "huge.safetensors"
    path.write_bytes((2**30).to_bytes(8, "little"))
    os.truncate(path, 2**31)
    with pytest.raises(InputError, match="above the limit"):
        safetensors.read_file(path)
    with pytest.raises(InputError, match="above the limit"):
        files.read_header_file(path)


@pytest.mark.slow
def test_chunk_over_4_gib_is_read_and_checked(tmp_path):
    tensor = torch.zeros(2**20 + 1, 4096, dtype=torch.uint8)
    tensor[-1] = 7
    torch.save({"x": tensor}, tmp_path / "large.bin")
    store = ChunkStore(torch_file.read_state_dict(tmp_path / "large.bin"))
    assert read(store, "x", (range(2**20 - 1, 2**20 + 1), range(1))).tolist() == [[0], [7]]
    (tmp_path / "large.bin").unlink()
