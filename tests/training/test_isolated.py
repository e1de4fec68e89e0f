"""A call in a process of its own."""

from functools import partial

import pytest

from megaferry.training.launch.isolated import isolated
from megaferry.training.plugins.scripts.overlay import scratch_copy


@pytest.mark.slow
def test_a_scratch_copy_goes_with_the_process(tmp_path):
    (source := tmp_path / "a" / "b" / "source").mkdir(parents=True)
    (source / "train.py").touch()
    copy = isolated(partial(scratch_copy, source), tmp_path / "call").result()
    assert (copy.name, copy.exists(), (source / "train.py").exists()) == ("source", False, True)
