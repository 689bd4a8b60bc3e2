import json

import pytest

import pins

PINNED = json.loads(pins.PINS.read_text())


@pytest.mark.slow
@pytest.mark.skipif(PINNED["machine"] != pins.machine(), reason=f"the pins hold for {PINNED['machine']}")
@pytest.mark.parametrize("family", pins.FAMILIES)
def test_a_short_run_gives_the_pinned_weights_and_summary(tmp_path, family):
    assert pins.measure(family, tmp_path) == PINNED[family]
