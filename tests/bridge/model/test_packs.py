"""No layer lets one sample of a pack reach the next."""

import pytest
import torch

from launching import run_ranks
from megaferry.bridge import AutoBridge
from stock import gap
from tiny import hf_logits, save_tiny, tokens

RECURRENT = ("qwen3_5_text", "nemotron_h", "falcon_h1")
LAYOUTS = {"whole": (1, 1), "pp2": (2, 1), "cp2": (1, 2), "leaking": (1, 1)}
#: The second sample begins within one of the scans' chunks, at the same place in both rows.
FIRST, SECOND = 70, 122
IDS = tokens(FIRST + SECOND)
IDS[1, FIRST:] = IDS[0, FIRST:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, cases = tmp_path_factory.mktemp("packs"), []
    pack = {"ids": IDS.tolist(), "positions": [[*range(FIRST), *range(SECOND)]] * 2}
    for family in RECURRENT:
        checkpoint = AutoBridge.import_ckpt(
            save_tiny(root / family, family), root / f"{family}.ckpt"
        )
        for name, (pp, cp) in LAYOUTS.items():
            own = {"pp": pp, "cp": cp, "leaks": name == "leaking", "out": root / f"{family}_{name}"}
            cases.append(pack | own | {"checkpoint": checkpoint})
    run_ranks("packed_logits", root, 2, cases)
    return root


def second_samples(folder, family, layout):
    logits = torch.full((*IDS.shape, 101), torch.nan)
    for places, part in map(torch.load, folder.glob(f"{family}_{layout}.[01]")):
        logits[:, places] = part
    return logits[:, FIRST:]


@pytest.mark.parametrize("layout", ["whole", "pp2", "cp2"])
@pytest.mark.parametrize("family", RECURRENT)
def test_another_first_sample_leaves_the_seconds_logits_as_they_were(folder, family, layout):
    after_one, after_another = second_samples(folder, family, layout)
    # Experts sum their tokens in another order.
    assert gap(after_one, after_another) <= (1e-6 if family == "nemotron_h" else 0)
    assert gap(after_one, hf_logits(folder / family, IDS[:1, FIRST:])[0]) < 1e-4


@pytest.mark.parametrize("family", RECURRENT)
def test_a_mask_on_attention_alone_would_be_noticed(folder, family):
    assert gap(*second_samples(folder, family, "leaking")) > 1e-2
