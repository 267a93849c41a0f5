import pytest

from tests import toy


@pytest.fixture(
    params=[pytest.param(engine, marks=[pytest.mark.slow] * (engine[1] != "0.3.6")) for engine in toy.ENGINES],
    ids="-".join,
)
def engine(request):
    """A strategy's name, and the release of ColossalAI beside it. CI has 0.5.0 in test_same_run.py."""
    return request.param
