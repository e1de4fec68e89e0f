"""Transformer Engine's kernels in plain torch, under its compiled extension's names.

One that is not here raises when it is called. So FP8, FlashAttention and the overlap of
tensor-parallel traffic do not run.
"""

import enum
import os
from collections import deque
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace

import torch

# Its helpers would be compiled, which takes minutes. The fused softmax has no stand-in.
os.environ.update(NVTE_TORCH_COMPILE="0", NVTE_MASKED_SOFTMAX_FUSION="0")

# The device: an H100.


class _Stream:
    """A CPU runs in order, so streams and events do nothing."""

    def __init__(self, *_, **__):
        self.wait_stream = self.wait_event = self.record_event = self.record = _nothing


def _nothing(*_, **__):
    return None


_awaited = deque(maxlen=16)


def _wait_once(transfer):
    if not any(transfer is earlier for earlier in _awaited):
        _awaited.append(transfer)
        transfer.wait()


torch.cpu_as_cuda = SimpleNamespace(
    **vars(torch.cuda)
    | {
        "is_available": lambda: True,
        "current_device": lambda: torch.device("cpu"),
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: SimpleNamespace(
            major=9, minor=0, multi_processor_count=132
        ),
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        **dict.fromkeys(("Stream", "Event", "current_stream"), _Stream),
        **dict.fromkeys(("stream", "device"), nullcontext),
        "synchronize": _nothing,
        "wait_once": _wait_once,
        "nvtx": SimpleNamespace(
            range_push=_nothing, range_pop=_nothing, range=torch.profiler.record_function
        ),
    }
)


def get_cudnn_version():
    return 92801


def get_cublasLt_version():  # noqa: N802
    return 130400


def get_num_cublas_streams():
    return 1


# The extension's types.

DType = enum.IntEnum(
    "DType",
    "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 "
    "kFloat8UE5M3",
)
NVTE_Fused_Attn_Backend = enum.IntEnum(
    "NVTE_Fused_Attn_Backend",
    {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2},
)
_TORCH_TYPES = {DType.kFloat32: torch.float32, DType.kBFloat16: torch.bfloat16}


class _Member(int):
    name = ""


class _Enum(type):
    """Has whichever members it is asked for."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        member = _Member(sum(isinstance(value, _Member) for value in vars(cls).values()))
        member.name = name
        setattr(cls, name, member)
        return member


def __getattr__(name):
    def missing(*_, **__):
        raise RuntimeError(f"Transformer Engine's kernel {name} has no stand-in")

    if name.startswith("__"):
        raise AttributeError(name)
    return globals().setdefault(name, _Enum(name, (), {}) if name[0].isupper() else missing)


# Matrix products. cuBLAS counts in columns, so A is the right factor.


def _product(a, transpose_a, b, transpose_b):
    if transpose_b:
        return b.flatten(end_dim=-2).float().T @ a.flatten(end_dim=-2).float()
    return b.float() @ (a.T if transpose_a else a).float()


def _store(out, result, accumulate):
    return out.copy_(result.view_as(out) + out if accumulate else result.view_as(out))


def generic_gemm(
    a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, _bias_dtype, gelu, _gelu_in, grad,
    _workspace, _size, accumulate, _split, *, comm_overlap, alpha, **_,
):  # fmt: skip
    assert not any((quantizer, gelu, comm_overlap))
    assert a.dtype == b.dtype
    result, bias_grad = alpha * _product(a, transpose_a, b, transpose_b), None
    if bias is not None and grad:
        bias_grad = b.flatten(end_dim=-2).float().sum(0).to(bias.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        return result.to(_TORCH_TYPES[dtype] if dtype else a.dtype), bias_grad, None, None
    return _store(out, result, accumulate), bias_grad, None, None


def te_general_grouped_gemm(
    a, transpose_a, b, transpose_b, outs, _dtype, splits, biases, _bias_dtype, single_output, _gelu,
    grad, _workspaces, _size, accumulate, *_,
):  # fmt: skip
    outs = outs[0].split(list(splits)) if single_output else outs
    for right, left, out, bias in zip(a, b, outs, biases, strict=True):
        result = _product(right, transpose_a, left, transpose_b)
        if bias.numel() and grad:
            bias.copy_(left.float().sum(0))
        elif bias.numel():
            result += bias
        _store(out, result, accumulate)
    return biases


# Norms.


def layernorm_fwd(x, weight, bias, eps, _out, quantizer, dtype, _margin, zero_centered):
    assert quantizer is None
    x = x.float()
    mean = torch.zeros_like(x[..., :1]) if bias is None else x.mean(-1, keepdim=True)
    scale = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    y = (x - mean) * scale * (weight.float() + zero_centered) + (0 if bias is None else bias)
    return y.to(_TORCH_TYPES[dtype]), None if bias is None else mean.flatten(), scale.flatten()


def rmsnorm_fwd(x, weight, *rest):
    return layernorm_fwd(x, weight, None, *rest)


def layernorm_bwd(dy, x, mean, scale, weight, _margin, zero_centered):
    dy, scale = dy.reshape(-1, len(weight)).float(), scale[:, None]
    normed = (x.reshape(dy.shape).float() - (0 if mean is None else mean[:, None])) * scale
    pulled = dy * (weight.float() + zero_centered)
    dx = pulled - normed * (pulled * normed).mean(-1, keepdim=True)
    if mean is not None:
        dx -= pulled.mean(-1, keepdim=True)
    return (dx * scale).view_as(x).to(x), (dy * normed).sum(0).to(weight), dy.sum(0).to(weight)


def rmsnorm_bwd(dy, x, *rest):
    return layernorm_bwd(dy, x, None, *rest)[:2]


# RoPE.


def fused_rope_forward(t, angles, starts, form, interleaved, bounds, cp_size, _cp_rank):
    assert starts is None
    assert cp_size == 1
    if form.name == "NVTE_THD":
        angles = angles[torch.cat([torch.arange(n) for n in bounds.diff()]), 0]
    else:
        angles = angles[: len(t)]
    turned, rest = t[..., : angles.shape[-1]].float(), t[..., angles.shape[-1] :]
    if interleaved:
        other = torch.stack([-turned[..., 1::2], turned[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = turned.chunk(2, dim=-1)
        other = torch.cat([-second, first], dim=-1)
    return torch.cat([(turned * angles.cos() + other * angles.sin()).to(t), rest], dim=-1)


def fused_rope_backward(gradient, angles, *rest):
    return fused_rope_forward(gradient, -angles, *rest)


# Attention. Transformer Engine's Python decides most of what has a kernel, and cuDNN the rest.


def get_fused_attn_backend(params):
    fits = all(size % 8 == 0 for size in (params.head_dim_qk, params.head_dim_v))
    kinds = NVTE_Fused_Attn_Backend
    return (kinds.NVTE_F16_arbitrary_seqlen, "") if fits else (kinds.NVTE_No_Backend, "head size")


def _heads_first(tensor, form):
    """Return `[batch, heads, tokens, width]`, in which a pack is a batch of one."""
    tensor = tensor.float()
    if form.name == "NVTE_THD":
        return tensor[None].transpose(1, 2)
    return tensor.permute(1, 2, 0, 3) if form.name == "NVTE_SBHD" else tensor.transpose(1, 2)


def _as_given(tensor, form, like):
    sequence_first = form.name == "NVTE_SBHD"
    tensor = tensor.permute(2, 0, 1, 3) if sequence_first else tensor.transpose(1, 2)
    return (tensor[0] if form.name == "NVTE_THD" else tensor).to(like).contiguous()


def _scores(q, k, scale, form, mask, window, bounds):
    queries, keys = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    allowed = (queries >= keys) | ("CAUSAL" not in mask.name)
    if window[0] >= 0:
        allowed &= queries - window[0] <= keys
    if form.name == "NVTE_THD":
        sample = torch.bucketize(keys, bounds, right=True)
        allowed &= sample[:, None] == sample
    return (q @ k.mT * scale).masked_fill(~allowed, -torch.inf)


def _ungrouped(q, k, v, form):
    q, k, v = (_heads_first(tensor, form) for tensor in (q, k, v))
    return q, *(tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))


def fused_attn_fwd(
    _longest_q, _longest_kv, training, scale, dropout, _fill, _layout, form, _scales, _bias_type,
    mask, _softmax, window, _diagonal, bounds, _bounds_kv, q, k, v, _dtype, _padded_q, _padded_kv,
    _pages_k, _pages_v, _quantizer_s, _quantizer_o, bias, sinks, *_,
):  # fmt: skip
    assert bias is None
    assert not (training and dropout)
    queries, keys, values = _ungrouped(q, k, v, form)
    scores = _scores(queries, keys, scale, form, mask, window, bounds)
    totals = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        totals = totals.logaddexp(sinks)
    out = _as_given((scores - totals).exp() @ values, form, q)
    return [out, totals, torch.zeros(2, dtype=torch.int64), *([] if sinks is None else [sinks])]


def fused_attn_bwd(
    _longest_q, _longest_kv, scale, _dropout, _fill, _layout, form, _form_do, _layout_dqkv, _scales,
    _scales_do, _bias_type, mask, _softmax, window, _diagonal, _deterministic, bounds, _bounds_kv,
    q, k, v, out, d_out, _dtype, saved, *_,
):  # fmt: skip
    totals, _random_state, *sinks = saved
    queries, keys, values = _ungrouped(q, k, v, form)
    shape = (*q.shape[:-1], v.shape[-1])
    out, d_out = (_heads_first(tensor.reshape(shape), form) for tensor in (out, d_out))
    weights = (_scores(queries, keys, scale, form, mask, window, bounds) - totals).exp()
    pull = (out * d_out).sum(-1, keepdim=True)
    d_scores = weights * (d_out @ values.mT - pull) * scale
    dk, dv = (
        _as_given(gradient.unflatten(1, (k.shape[-2], -1)).sum(2), form, k)
        for gradient in (d_scores.mT @ queries, weights.mT @ d_out)
    )
    d_sinks = [-((sink - totals).exp() * pull).sum((0, 2), keepdim=True) for sink in sinks]
    return [_as_given(d_scores @ keys, form, q), dk, dv, None, *d_sinks]


def convert_thd_to_bshd(tensor, bounds, batch, length):
    padded = tensor.new_zeros(batch, length, *tensor.shape[1:])
    for row, (start, end) in zip(padded, pairwise(bounds), strict=True):
        row[: end - start] = tensor[start:end]
    return padded


def convert_bshd_to_thd(tensor, bounds, _tokens):
    return torch.cat([row[:length] for row, length in zip(tensor, bounds.diff(), strict=True)])


# Sorting tokens by expert. These are Triton's.


def make_row_id_map(routing, tokens, experts):
    """Only these kernels read it, so it is the routing itself, at the width of the real one."""
    return torch.cat([routing.int(), torch.zeros(tokens, experts + 1, dtype=torch.int32)], dim=1)


def _routed(routing, experts):
    return routing[:, :experts].T.nonzero(as_tuple=True)


def permute_with_mask_map(rows, routing, probs, scale, padding, _tokens, experts, *_):
    assert scale is padding is None
    expert, token = _routed(routing, experts)
    return rows[token], None, None if probs is None else probs[token, expert]


def unpermute_with_mask_map(rows, routing, merging, probs, padding, tokens, experts, width):
    assert merging is padding is None
    expert, token = _routed(routing, experts)
    summed = torch.zeros(tokens, width).index_add(0, token, rows.float()).to(rows)
    if probs is None:
        return summed, None
    return summed, probs.new_zeros(tokens, experts).index_put((token, expert), probs)


def make_chunk_sort_map(sizes, order, tokens, _chunks):
    chunks = torch.arange(tokens).split(sizes.tolist())
    return torch.cat([chunks[index] for index in order])


def sort_chunks_by_map(rows, order, probs, _tokens, _width, is_forward):
    order = order if is_forward else order.argsort()
    return rows[order], None if probs is None else probs[order]


# The optimizer.


def multi_tensor_adam(_chunk, _flag, tensors, lr, beta1, beta2, eps, step, adamw, corrects, decay):
    assert adamw
    assert corrects
    for gradient, weight, first, second in zip(*tensors, strict=True):
        first.lerp_(gradient, 1 - beta1)
        second.lerp_(gradient.square(), 1 - beta2)
        update = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + eps)
        weight.sub_(lr * (update + decay * weight))


def multi_tensor_l2norm(_chunk, _flag, tensors, _each):
    return torch.stack([tensor.float().norm() for tensor in tensors[0]]).norm().view(1), None


def multi_tensor_scale(_chunk, _flag, tensors, factor):
    for source, target in zip(*tensors, strict=True):
        target.copy_(source * float(factor))


multi_tensor_scale_tensor = multi_tensor_scale
