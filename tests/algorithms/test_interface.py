"""What an algorithm gets from the interface: any number of ranks, a command, a dry run, a resume, and any sampler."""

import ast
import json
import shutil
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import pytest
import torch
import yaml

from coach import CoachError, algorithms
from coach.algorithms import (
    Algorithm,
    Frozen,
    GroupConfig,
    Objective,
    OnlineAlgorithm,
    Term,
    TrainConfig,
    Trained,
    cross_entropy,
)
from coach.cli.main import main
from coach.registry import ALGORITHMS
from coach.sampling import Response, Sampler
from coach.sampling.draw import gumbel_max
from tests import launch, toy
from tests.algorithms.rank_cases import CASES, NCA, OTHER_CASES, PAIRS, train, two_steps
from tests.environments.scripted import Count
from tests.models.reference import distance
from tests.tiny import tiny_folder, tiny_model

EXAMPLE = Path(NCA.rpartition(":")[0])


@pytest.mark.parametrize(
    ("method", "strategy"), CASES + [pytest.param(*case, marks=pytest.mark.slow) for case in OTHER_CASES]
)
def test_three_ranks_give_one_processs_gradients(on_ranks, tmp_path, method, strategy):
    """The second update too: only there do the dual clip and a following reference act."""
    expected, (step, _) = two_steps(tmp_path, method, "naive", like=strategy, micro_batch_tokens=4096)
    half = "gemini" in strategy
    which = "gradients" if (method, strategy) in CASES else "other gradients"
    for gradients, steps in on_ranks("tests.algorithms.rank_cases", 3, which)(method, strategy):
        distances = [distance(*pair) for pair in zip(gradients, expected, strict=True)]
        print("gradients differ by", *(f"{value:.1e}" for value in distances))
        assert max(distances) < (5e-2 if half else 1e-5)
        assert steps[0] == pytest.approx(
            step, rel=0.05 if half else 1e-4, abs=2e-2 if half and which != "gradients" else 1e-5
        )
    assert step.get("kl", 1) > 0


def test_the_dual_clip_acts_in_that_case(tmp_path):
    clipped, _ = two_steps(tmp_path / "clipped", "dual-clip", "naive")
    plain, _ = two_steps(tmp_path / "plain", "dual-clip", "naive", dual_clip=None)
    assert distance(clipped[0], plain[0]) == 0 and distance(clipped[1], plain[1]) > 0.01


@pytest.mark.parametrize(
    ("which", "method", "strategy"),
    [("gradients", "orpo", "ddp")]
    + [pytest.param("resumes", *case, marks=pytest.mark.slow) for case in CASES + OTHER_CASES],
)
def test_each_method_resumes_bit_for_bit_on_three_ranks(on_ranks, which, method, strategy):
    """Three are the fewest on which the order of a sum over ranks shows."""
    results = on_ranks("tests.algorithms.rank_cases", 3, which)("resume", method, strategy)
    for stopped, (weights, log), (resumed_weights, resumed_log) in results:
        assert (stopped, resumed_log) == (2, log)
        assert toy.same_bits(weights, resumed_weights)


def test_a_users_algorithm_trains_under_fsdp_and_resumes_bit_for_bit(on_ranks, tmp_path):
    alone = toy.logged(train(NCA, tmp_path, max_steps=4).output)
    for stopped, (log, weights), (resumed_log, resumed_weights) in on_ranks("tests.algorithms.rank_cases", 2)(
        "resumed"
    ):
        assert (stopped, resumed_log) == (2, log)
        assert toy.same_bits(weights, resumed_weights)
        assert [row["loss"] for row in log] == pytest.approx([row["loss"] for row in alone], abs=1e-4)
    assert alone[0]["loss"] == pytest.approx(2 * 0.693147) and alone[-1]["margin"] > 0.05


def test_a_users_algorithm_has_a_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("pairs.json").write_text(json.dumps(PAIRS))
    flags = ["train", f"--algorithm={shutil.copy(EXAMPLE, 'nca.py')}:NCA", f"--pretrain={tiny_folder(Path('base'))}"]
    flags += ["--data=pairs.json", "--batch_size=4", "--output=run", "--beta=0.5"]
    with pytest.raises(SystemExit, match="0"):
        main([*flags[:2], "--help"])
    main([*flags, "--dry_run"])
    printed = " ".join(capsys.readouterr().out.split())
    assert all(text in printed for text in ("Scales the log-ratios", "--reference", "reference: weights", "run fits"))
    main(flags)
    main(["train", "--config=run/config.yaml", "--epochs=2"])
    assert [row["step"] for row in toy.logged(Path("run"))] == [1, 2, 3, 4]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["beta"] == 0.5
    assert "nca_loss" in Path("run/report.html").read_text() and "NCATrainer" in Path("run/model/README.md").read_text()
    with pytest.raises(SystemExit, match="differ in beta"):
        main([*flags, "--epochs=3", "--beta=0.2"])
    Path("nca.py").write_text(EXAMPLE.read_text().replace(")) / 2", ")) / 3"))
    with pytest.raises(SystemExit, match="differ in the code of algorithm"):
        main([*flags, "--epochs=3"])


def test_algorithms_import_only_the_public_interface():
    files = [launch.ROOT / f"{path.partition(':')[0].replace('.', '/')}.py" for path, _ in ALGORITHMS.values()]
    for file in (*files, EXAMPLE):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("coach"):
                assert node.module == "coach.algorithms", file
                assert {name.name for name in node.names} <= set(algorithms.__all__)
    assert len(EXAMPLE.read_text().splitlines()) < 60


class Plain(Sampler):
    """One forward pass of its own copy of the model for each token. It answers the latest request first."""

    def __init__(self, lag=0):
        self.model, self.queue, self.versions, self._lag = tiny_model("llama", seed=9), [], [], lag

    def update_weights(self, actor, version):
        self.model.load_state_dict({name.removeprefix("model."): value for name, value in actor.state_dict().items()})
        self.versions.append(version)

    def submit(self, request):
        self.queue.append(request)

    @torch.no_grad()
    def collect(self):
        request, ids, log_probs = self.queue.pop(), [], []
        while len(ids) < request.max_new_tokens and not (ids and ids[-1] in request.stop_token_ids):
            logits = self.model(torch.tensor([[*request.prompt, *ids]])).logits[:, -1] / self.config.temperature
            ids.append(int(gumbel_max(logits, torch.tensor([request.key]), request.position + len(ids))[0]))
            log_probs.append(float(logits.log_softmax(1)[0, ids[-1]]))
        return [Response(request.id, ids, log_probs, ids[-1] in request.stop_token_ids, self.versions[-1] - self._lag)]


SAMPLED = {"max_steps": 3, "num_samples": 2, "max_new_tokens": 4, "temperature": 0.8, "stop_token_ids": toy.STOP_IDS}
REWARDED = {"reward": toy.even_share, "eval_ratio": 0.25}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ppo", REWARDED),
        ("grpo", REWARDED),
        ("ppo", {"env": Count, "data": None}),
        ("grpo", {"env": Count, "data": None}),
    ],
)
def test_any_sampler_gives_the_same_run_in_whatever_order_it_answers(name, settings, tmp_path):
    expected = toy.logged(train(name, tmp_path / "coach", **SAMPLED | settings).output)
    recorder = toy.Recorder()
    run = train(name, tmp_path / "own", sampler=(sampler := Plain()), callbacks=recorder, **SAMPLED | settings)
    for found, row in zip(toy.logged(run.output), expected, strict=True):
        assert found == pytest.approx(row | {"sampler_gap": 0, "capped_share": 0, "staleness": 0}, abs=1e-4)
    assert sampler.versions == [0, 1, 2, 3]
    for step, experience in enumerate(recorder.experiences):
        for rollout in experience.rollouts:
            assert rollout.sample.version == step
            assert rollout.sample.log_probs.tolist() == pytest.approx(rollout.log_probs.tolist(), abs=1e-5)


def test_samples_of_other_weights_are_refused(tmp_path):
    with pytest.raises(CoachError, match="drew from the weights of step -1"):
        train("grpo", tmp_path, sampler=Plain(lag=1), **SAMPLED | REWARDED)


class Reinforce(OnlineAlgorithm[GroupConfig]):
    models = {"policy": Trained()}

    def objectives(self, batch):
        rewards = batch.per_token(lambda rollout: self.reward(rollout.sample))
        inputs = {"advantages": rewards - rewards.mean()}
        yield Objective(
            batch.groups,
            lambda log_probs, advantages: {"loss": -advantages * log_probs},
            {"loss": Term(batch.tokens)},
            inputs,
        )


def test_an_online_algorithm_needs_only_its_objectives(tmp_path):
    rows = train(Reinforce, tmp_path, **SAMPLED | REWARDED | {"max_steps": 12, "lr": 1e-2, "num_samples": 8}).metrics
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.2 and "kl" not in rows[0]


class StayClose(Algorithm[TrainConfig]):
    models = {"actor": Trained(), "reference": Frozen()}

    def objectives(self, batch):
        yield algorithms.cross_entropy(batch.groups, "nll")
        distances = {"from_logits": lambda ours, theirs: (ours - theirs).square().mean(1), "frozen": "reference"}
        yield Objective(batch.groups, lambda squares: {"drift": squares}, {"drift": Term(batch.tokens)}, **distances)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_loss_can_see_the_logits_of_the_reference(lora_rank, tmp_path):
    rows = train(StayClose, tmp_path, max_steps=2, lora_rank=lora_rank, lr=1e-2).metrics
    assert rows[0]["drift"] == pytest.approx(0, abs=1e-10) and rows[1]["drift"] > 1e-5


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(TrainConfig):
    share: "float" = 1.0


class Replay(Algorithm[ReplayConfig]):
    """It has tensors where numbers are asked for, and draws further rows in its evaluations too."""

    extra_data = {"replay_data": "Further rows."}
    seen = torch.tensor(0)

    def objectives(self, batch):
        self.seen = self.seen + batch.training
        self.log(seen=self.seen)
        yield Objective(
            batch.groups, lambda x, w: {"nll": -x * w}, {"nll": Term(batch.weights.sum())}, {"w": [1] * batch.tokens}
        )
        yield cross_entropy(self.draw("replay_data", 2), "replayed", self.config.share)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = torch.tensor(state["seen"])


def test_evaluations_leave_training_as_it_is_and_tensors_count_as_numbers(tmp_path):
    settings = {"max_steps": 4, "replay_data": PAIRS[:5], "share": 0.5, "eval_ratio": 0.25}
    whole = train(Replay, tmp_path / "whole", **settings).metrics
    train(Replay, tmp_path / "broken", eval_steps=1, callbacks=toy.StopAt(2), **settings)
    resumed = train(Replay, tmp_path / "broken", eval_steps=1, **settings).metrics
    assert [(row["loss"], row["seen"]) for row in resumed] == [(row["loss"], n) for n, row in enumerate(whole, 1)]
    assert resumed[-1]["eval_loss"] == whole[-1]["eval_loss"]


class Undecorated(TrainConfig):
    beta: float = 0.1


def config_with(**kinds):
    fields = [(name, kind, 1) for name, kind in kinds.items()]
    return make_dataclass("Own", fields, bases=(TrainConfig,), frozen=True, kw_only=True)


def algorithm_with(objective=None, config=TrainConfig, **attributes):
    class Mistaken(Algorithm[config]):
        def objectives(self, batch):
            yield Objective(batch.groups, **{"loss": lambda x: {"a": x}, "terms": {"a": Term(1)}} | (objective or {}))

    return type("Mistaken", (Mistaken,), attributes)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (Algorithm, "with the method `objectives`"),
        (algorithm_with(config=Undecorated), "under @dataclass"),
        (algorithm_with(models={"teacher": Frozen()}), "must be Trained"),
        (algorithm_with(rows="pair"), "rows must be one of"),
        (algorithm_with({"terms": {"b": Term(1)}}), "with the terms b, not a"),
        (algorithm_with({"loss": lambda x: x.sum()}), "not a Tensor"),
        (algorithm_with({"loss": lambda x: {"a": x.detach()}}), "no update"),
        (algorithm_with({"inputs": {"old": torch.zeros(3)}}), r"the input old has 3 values, for \d+ tokens"),
        (algorithm_with(rows="prompts"), "also be a subclass of SamplingConfig"),
        (algorithm_with(config=config_with(clip=tuple[float, float])), "clip must be a number"),
        (algorithm_with(config=config_with(lr=float)), "must not have the setting lr"),
        (algorithm_with(state_dict=lambda _: {"a": object()}), "state_dict must be JSON"),
        (algorithm_with(objectives=lambda _, b: [cross_entropy(b.groups, "a")] * 2), "two objectives have a term"),
        (algorithm_with(objectives=lambda _, b: [cross_entropy(b.groups, n) for n in ("a", "loss")]), "sole term"),
        (algorithm_with({"role": "critic"}), "what trains is actor"),
    ],
)
def test_an_algorithms_mistakes_are_named(algorithm, message, tmp_path):
    with pytest.raises(CoachError, match=message):
        train(algorithm, tmp_path, max_steps=1)


def test_a_term_with_nothing_to_divide_by_is_refused():
    with pytest.raises(CoachError, match="count must be above 0"):
        Term(0)
