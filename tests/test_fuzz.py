"""A short sample of what `python -m tools.fuzz` runs for minutes."""

import random

import pytest

import lanewise as lw
from tools.fuzz import PARSERS


@pytest.mark.filterwarnings("ignore::lanewise.TimingWarning")
@pytest.mark.parametrize("name", PARSERS)
def test_damaged_input_gives_only_our_errors(name):
    accepted = 0
    for case in range(200):
        try:
            PARSERS[name](random.Random(f"sample {case}"))
            accepted += 1
        except lw.Error:
            pass
    assert accepted >= 5, "the damage hides all but the parser's first checks"
