"""OLMo 3: OLMo 2 with a window in three layers of four, whose RoPE is never scaled."""

from .fields import Window
from .olmo2 import OLMO2
from .rope import Rope

OLMO3 = OLMO2.derive(
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    defaults={"rope_theta": 500000, "rope_local_base_freq": 500000, "sliding_window": 4096},
    fields=[Rope(types=("default", "yarn"), windowed=True), Window(lambda _, n: (n + 1) % 4)],
)
