import pytest

from coach.config.training import TrainConfig
from coach.trainers import SFTTrainer
from tests.trainers.test_offline import ROWS, trained


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lr_schedule": "cosine", "min_lr_ratio": 0.1}, {50: 0.5, 100: 1, 600: 0.55, 1100: 0.1, 5000: 0.1}),
        ({"lr_schedule": "noam"}, {0: 0, 50: 0.05, 100: 0.1, 400: 0.05, 5000: 1100**-0.5}),
        ({"lr_schedule": "linear"}, {25: 0.25, 100: 1, 350: 0.75, 1100: 0, 5000: 0}),
        ({"lr_schedule": "exponential"}, {50: 0.5, 100: 1, 102: 0.9025, 5000: 0.95**1000}),
        ({"lr_schedule": "constant"}, {0: 0, 50: 0.5, 100: 1, 5000: 1}),
    ],
)
def test_worked_examples(settings, expected):
    config = TrainConfig(warmup_steps=100, **settings)
    assert {step: TrainConfig.lr_factor(config, step, 1100) for step in expected} == pytest.approx(
        expected, rel=1e-9, abs=0
    )


def test_a_run_follows_its_schedule():
    _, log = trained(SFTTrainer, ROWS, lr=0.01, max_steps=6, lr_schedule="linear", warmup_ratio=0.3)
    assert log.column("lr") == pytest.approx([0, 0.005, 0.01, 0.0075, 0.005, 0.0025])
