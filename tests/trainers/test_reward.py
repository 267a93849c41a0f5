import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from coach import CoachError
from coach.models import Critic, RewardModel
from coach.models.score_heads import statistics_of
from coach.rewards import load_reward
from coach.strategies import NaiveStrategy
from coach.trainers import RewardModelTrainer
from coach.trainers.export import export_model
from tests.models.reference import plain_scores
from tests.rewards.test_scoring import respond
from tests.tiny import tiny_folder, tiny_model
from tests.trainers.test_offline import PAIRS, groups_of, trained

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<unused>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def with_wide_head(family):
    body = tiny_model(family)
    return RewardModel(body, torch.nn.Linear(32, 1, bias=False))


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
@pytest.mark.parametrize("budget", [4096, 8])
def test_loss_metrics_and_gradient_follow_the_formula(family, budget):
    pairs = [*PAIRS, {"prompt": "the<eos>film", "chosen": " was<eos> good", "rejected": " bad"}]
    plain = with_wide_head(family)
    chosen, rejected = plain_scores(tiny_model(family).base_model, plain.value_head, groups_of(pairs)).view(-1, 2).T
    ranking, center = -(chosen - rejected).sigmoid().log().mean(), chosen.square().mean() + rejected.square().mean()
    expected = {
        "loss": ranking + 0.3 * center,
        "ranking_loss": ranking,
        "center_loss": center,
        "accuracy": (chosen > rejected).float().mean(),
        "margin": (chosen - rejected).mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
    }
    options = {"center_coef": 0.3, "batch_size": 11, "micro_batch_tokens": budget, "max_grad_norm": 0}
    trainer, log = trained(RewardModelTrainer, pairs, model=with_wide_head(family), **options)
    assert {name: log.steps[0][name] for name in expected} == pytest.approx(
        {name: value.item() for name, value in expected.items()}, abs=1e-5
    )
    expected["loss"].backward()
    first_moment = trainer.optimizers["reward"].state_dict()["exp_avg"]["value_head.weight"]
    torch.testing.assert_close(first_moment / 0.1, plain.value_head.weight.grad)


def test_it_learns_to_rank_unseen_pairs_and_centring_keeps_the_scores_small():
    free, centred = (
        trained(RewardModelTrainer, PAIRS[:8], PAIRS[8:], lr=5e-3, max_steps=12, center_coef=coef)[1].evaluations[-1]
        for coef in (0, 1)
    )
    assert free["eval_accuracy"] == centred["eval_accuracy"] == 1
    assert centred["eval_center_loss"] < free["eval_center_loss"] / 4


@pytest.mark.parametrize(("family", "rank"), [("llama", 0), ("gpt2", 2), ("roberta", 2)])
def test_what_it_writes_scores_the_same_as_a_reward_and_as_a_critic(family, rank, tmp_path):
    base = tiny_folder(tmp_path / "base", family)
    pair = {"prompt": [{"role": "user", "content": "the film"}], "chosen": "good", "rejected": "bad story"}
    options = {"chat_template": TEMPLATE, "system_prompt": "like", "output": str(tmp_path / "run"), "max_steps": 3}
    model = RewardModel.from_pretrained(base, lora_rank=rank)
    _, log = trained(RewardModelTrainer, rows := [pair], rows, model=model, lr=1e-2, **options)
    expected = [log.evaluations[-1][f"eval_{side}_reward"] for side in ("chosen", "rejected")]
    assert expected[0] - expected[1] > 0.1
    replies = [[{"role": "assistant", "content": pair[side]}] for side in ("chosen", "rejected")]
    [group] = log.batches[0]
    # A critic values the state before a token, so the score is its value of one more.
    longer = [type(group)(group.prefix + own.ids, (type(own).of((5,)),)) for own in group.continuations]
    for folder in ["model", "adapter"][: 1 + bool(rank)]:
        path = tmp_path / "run" / folder
        assert load_reward(path)([pair["prompt"]] * 2, replies) == pytest.approx(expected, abs=1e-5)
        assert Critic.from_pretrained(path)(longer).tolist() == pytest.approx(expected, abs=1e-5)
    if family != "roberta":
        path = tmp_path / "run/model"
        inputs = AutoTokenizer.from_pretrained(path).apply_chat_template(
            pair["prompt"] + replies[0], return_tensors="pt"
        )
        logit = AutoModelForSequenceClassification.from_pretrained(path)(input_ids=inputs["input_ids"]).logits
        assert logit.item() == pytest.approx(expected[0], abs=1e-5)


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_the_statistics_of_its_scores_go_wherever_the_model_goes(rank, tmp_path, tokenizer):
    model, run = RewardModel.from_pretrained(tiny_folder(tmp_path / "base"), lora_rank=rank), tmp_path / "run"
    options = {"lr": 1e-2, "output": str(run), "max_steps": 2, "save_steps": 1, "keep_checkpoints": 2}
    trainer, _ = trained(RewardModelTrainer, PAIRS, model=model, **options)
    scores = trainer.model(groups_of(PAIRS)).detach()
    mean, std = scores.mean().item(), scores.std(correction=0).item()
    export_model(run, tmp_path / "exported")
    blank = RewardModel.from_pretrained(tmp_path / "base", lora_rank=rank)
    NaiveStrategy().load_model(blank, run / "model")
    for reward in [trainer.model, blank, run / "model", tmp_path / "exported", run / "adapter"][: 4 + bool(rank)]:
        raw, normalized = (respond(tokenizer, [reward], normalize_reward=on) for on in (False, True))
        assert [one.score for one in normalized] == pytest.approx([(one.score - mean) / std for one in raw], abs=1e-4)

    further = RewardModel.from_pretrained(run / "model")
    options |= {"output": str(tmp_path / "further")}
    trainer, _ = trained(RewardModelTrainer, PAIRS, model=further, **options)
    assert statistics_of(further.model.config)["std"] != pytest.approx(std)
    export_model(tmp_path / "further/checkpoints/step-1", tmp_path / "early")
    with pytest.raises(CoachError, match="which `coach rm` stores at the end of a run"):
        respond(tokenizer, [tmp_path / "early"], normalize_reward=True)


def test_a_folder_without_a_head_is_no_reward(tmp_path):
    with pytest.raises(CoachError, match="has no head weights"):
        load_reward(tiny_folder(tmp_path))
