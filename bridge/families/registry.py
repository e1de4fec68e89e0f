"""Find a family: among our own, or those that other packages register."""

from ...common.errors import InputError
from .cohere2 import COHERE2
from .deepseek_v2 import DEEPSEEK_V2
from .deepseek_v3 import DEEPSEEK_V3
from .deepseek_v32 import DEEPSEEK_V32
from .dots1 import DOTS1
from .ernie4_5 import ERNIE4_5
from .ernie4_5_moe import ERNIE4_5_MOE
from .exaone4 import EXAONE4
from .exaone_moe import EXAONE_MOE
from .falcon_h1 import FALCON_H1
from .family import Family
from .gemma import GEMMA
from .gemma2 import GEMMA2
from .gemma3 import GEMMA3
from .gemma4 import GEMMA4
from .glm4 import GLM4
from .glm4_moe import GLM4_MOE
from .glm4_moe_lite import GLM4_MOE_LITE
from .glm5 import GLM5
from .gpt2 import GPT2
from .gpt_neox import GPT_NEOX
from .gpt_oss import GPT_OSS
from .granite import GRANITE
from .granite_hybrid import GRANITE_HYBRID
from .granite_moe import GRANITE_MOE
from .hy_v3 import HY_V3
from .internlm3 import INTERNLM3
from .kimi_k2 import KIMI_K2
from .llama import LLAMA
from .llama4 import LLAMA4
from .mimo import MIMO
from .mimo_v2_flash import MIMO_V2_FLASH
from .minimax_m2 import MINIMAX_M2
from .ministral3 import MINISTRAL3
from .mistral import MISTRAL
from .mixtral import MIXTRAL
from .nemotron import NEMOTRON
from .nemotron_h import NEMOTRON_H
from .olmo2 import OLMO2
from .olmo3 import OLMO3
from .olmoe import OLMOE
from .phi3 import PHI3
from .qwen2 import QWEN2
from .qwen2_moe import QWEN2_MOE
from .qwen3 import QWEN3
from .qwen3_5 import QWEN3_5
from .qwen3_5_moe import QWEN3_5_MOE
from .qwen3_moe import QWEN3_MOE
from .qwen3_next import QWEN3_NEXT
from .sarvam_moe import SARVAM_MOE
from .smollm3 import SMOLLM3

ENTRY_POINTS = "megaferry.families"

#: Where several families can describe a checkpoint that has no config, the first is taken.
BUILT_IN = {
    family.model_type: family
    for family in (
        *(LLAMA, MISTRAL, QWEN2, QWEN3, PHI3, GEMMA2, GEMMA3, GRANITE, GPT2),
        *(MIXTRAL, QWEN2_MOE, QWEN3_MOE, GRANITE_MOE, GLM4_MOE, DEEPSEEK_V3, GPT_OSS),
        *(GEMMA, OLMO2, OLMO3, EXAONE4, SMOLLM3),
        *(GPT_NEOX, COHERE2, GLM4, NEMOTRON, MINISTRAL3),
        *(ERNIE4_5, INTERNLM3, MIMO, OLMOE, MINIMAX_M2),
        *(EXAONE_MOE, KIMI_K2, DEEPSEEK_V2, GLM4_MOE_LITE, HY_V3),
        *(DOTS1, ERNIE4_5_MOE, SARVAM_MOE, LLAMA4, GEMMA4),
        *(MIMO_V2_FLASH, DEEPSEEK_V32, GLM5, QWEN3_NEXT, QWEN3_5),
        *(QWEN3_5_MOE, NEMOTRON_H, GRANITE_HYBRID, FALCON_H1),
    )
}


def family_of(model_type: object) -> Family:
    """Return the family for a config's `model_type`.

    Raises:
        InputError: There is none, or its plugin is broken.
    """
    if isinstance(model_type, str) and model_type in BUILT_IN:
        return BUILT_IN[model_type]
    # Scanning the installed packages is slow, so the built-in families do without.
    from importlib.metadata import entry_points

    plugins = entry_points(group=ENTRY_POINTS)
    found = [plugin for plugin in plugins if plugin.name == model_type]
    if not found:
        raise InputError(
            f"the architecture {model_type!r} is not supported",
            f"Supported: {', '.join(sorted({*BUILT_IN, *plugins.names}))}. "
            "docs/adding-a-family.md shows how to add one. Without a family, any causal model of "
            "transformers trains with `megaferry train MODEL --set train.backend=fsdp2`.",
        )
    if len(found) > 1:
        modules = " and ".join(plugin.value for plugin in found)
        raise InputError(f"{modules} both register {model_type}", "Uninstall one of them.")
    remedy = "Fix or uninstall the package that registers it."
    try:
        family = found[0].load()
    except Exception as error:
        raise InputError(f"the plugin {found[0].value} does not load: {error!r}", remedy) from error
    if not isinstance(family, Family) or family.model_type != model_type:
        raise InputError(f"the plugin {found[0].value} is not a Family for {model_type}", remedy)
    return family
