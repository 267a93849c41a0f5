import json

import pytest

from tests.algorithms.curves import COMMANDS, RECORDED, curve


@pytest.mark.parametrize("name", COMMANDS)
def test_each_method_repeats_its_recorded_curves(name, tmp_path):
    recorded = {
        key.removeprefix(f"{name}/"): values
        for key, values in json.loads(RECORDED.read_text()).items()
        if key.startswith(f"{name}/")
    }
    rows = curve(name, tmp_path)
    assert rows[-1].keys() == recorded.keys()
    for key, values in recorded.items():
        assert [row[key] for row in rows if key in row] == pytest.approx(values, rel=1e-3, abs=1e-4), key
