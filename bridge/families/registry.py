"""Find a family: among our own, or those that other packages register."""

from ...common.errors import InputError
from .deepseek_v3 import DEEPSEEK_V3
from .family import Family
from .gemma2 import GEMMA2
from .gemma3 import GEMMA3
from .glm4_moe import GLM4_MOE
from .gpt2 import GPT2
from .gpt_oss import GPT_OSS
from .granite import GRANITE
from .granite_moe import GRANITE_MOE
from .llama import LLAMA
from .mistral import MISTRAL
from .mixtral import MIXTRAL
from .phi3 import PHI3
from .qwen2 import QWEN2
from .qwen2_moe import QWEN2_MOE
from .qwen3 import QWEN3
from .qwen3_moe import QWEN3_MOE

ENTRY_POINTS = "megaferry.families"

#: Where several families can describe a checkpoint that has no config, the first is taken.
BUILT_IN = {
    family.model_type: family
    for family in (
        *(LLAMA, MISTRAL, QWEN2, QWEN3, PHI3, GEMMA2, GEMMA3, GRANITE, GPT2),
        *(MIXTRAL, QWEN2_MOE, QWEN3_MOE, GRANITE_MOE, GLM4_MOE, DEEPSEEK_V3, GPT_OSS),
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
