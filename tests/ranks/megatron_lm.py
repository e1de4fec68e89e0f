"""Megatron-LM itself, as a user runs it: its parser, its builder, its loader and its saver.

Each case in `cases.json` gives flags. The model is loaded with them and saved in both formats.
"""

import json
import os
import sys
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training import arguments, checkpointing, global_vars
from megatron.training.argument_utils import (
    gpt_config_from_args,
    hybrid_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import parse_args, validate_args
from megatron.training.models.gpt import GPTModelBuilder
from megatron.training.models.hybrid import HybridModelBuilder

from megaferry.bridge.model.build import start_parallel_state
from megaferry.training.launch.process import as_rank
from tiny import tokens

ON_A_CPU = """
    --transformer-impl local --use-cpu-initialization --distributed-backend gloo --no-rope-fusion
    --no-persist-layer-norm --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-bias-swiglu-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-one-logger
    --micro-batch-size 1 --global-batch-size 4 --seq-length 48 --tokenizer-type NullTokenizer
    --train-iters 1 --lr 1e-4 --save-interval 1 --no-save-rng --no-load-rng --no-save-optim
    --make-vocab-size-divisible-by 4 --mock-data
""".split()  # noqa: SIM905


# With TP, the parser asks the GPU for its generation, to advise on an environment variable.
arguments.get_device_arch_version = lambda: 10


def configure(flags):
    global_vars.unset_global_variables()
    sys.argv = ["pretrain_gpt.py", *ON_A_CPU, *flags]
    args = validate_args(parse_args())
    described = hybrid_config_from_args if args.hybrid_layer_pattern else gpt_config_from_args
    container = pretrain_cfg_container_from_args(args, described(args))
    global_vars.set_global_variables(args, container)
    return args, container.model


def run(case):
    os.environ.update(case["environment"])
    args, config = configure([*case["flags"], "--pretrained-checkpoint", case["load"]])
    parallel_state.destroy_model_parallel()
    stages = args.virtual_pipeline_model_parallel_size
    start_parallel_state(
        tensor_model_parallel_size=args.tensor_model_parallel_size,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=stages,
        expert_model_parallel_size=args.expert_model_parallel_size,
    )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    builder = (HybridModelBuilder if args.hybrid_layer_pattern else GPTModelBuilder)(config)
    chunks = [
        builder.build_model(groups, vp_stage=v) for v in (range(stages) if stages else [None])
    ]
    checkpointing.load_checkpoint(chunks, None, None)
    if args.pipeline_model_parallel_size == 1:
        ids = tokens()
        with torch.no_grad():
            positions = torch.arange(ids.shape[1]).expand_as(ids)
            logits = chunks[0].eval()(ids, positions, None, runtime_gather_output=True)
        if args.rank == 0:
            torch.save(logits, case["logits"])
    for kind, folder in case["save"].items():
        configure([*case["flags"], "--save", folder, "--ckpt-format", kind])
        checkpointing.save_checkpoint(7, chunks, None, None, 0)
    for name in case["environment"]:
        del os.environ[name]


if __name__ == "__main__":
    workspace = Path(sys.argv[1])
    with as_rank(workspace):
        for each in json.loads((workspace / "cases.json").read_text()):
            run(each)
