"""Arcee (AFM): Llama, but its MLP has no gate and squares a ReLU."""

from megaferry.bridge.families import Rename, family_of

ARCEE = family_of("llama").derive(
    model_type="arcee",
    architecture="ArceeForCausalLM",
    defaults={
        "hidden_size": 2560,
        "intermediate_size": 18432,
        "max_position_embeddings": 4096,
        "hidden_act": "relu2",
        "rms_norm_eps": 1e-5,
    },
    constants={"gated_linear_unit": False},
    layer={"mlp.linear_fc1.*": Rename("mlp.up_proj.*")},
)
