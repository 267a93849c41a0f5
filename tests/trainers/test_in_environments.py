"""The online trainers on whole episodes."""

import json
import random
from itertools import product

import pytest
import torch

from coach import CoachError
from coach.cli.main import main
from coach.environments import Step
from tests import toy
from tests.models.reference import distance, gradients, plain_log_probs
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainers.test_grpo import grpo

TURNS = "{% for m in messages %}<{{ m.role }}>BODY<eos>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
ROLES = ["<user>", "<assistant>", "<tool>", "<system>"]
# A random model writes no </think>, so here an earlier turn's reasoning is all but its last character.
FORGETTING = TURNS.replace("BODY", "{{ m.content[-1:] if m.role == 'assistant' and not loop.last else m.content }}")
CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
WITH_TOOLS = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}" + TURNS.replace(
    "BODY", "{{ m.content }}" + CALLS
)


class Lengths:
    """Three turns, each paid by its length."""

    def tasks(self, split):
        return {"train": [0, 1, 2], "validation": [3]}.get(split, [])

    def reset(self, task):
        self.turns = 0
        return [{"role": "user", "content": f"task {task}"}]

    def step(self, message):
        self.turns += 1
        return Step([{"role": "user", "content": "go on"}], len(message["content"]) / 10, self.turns == 3)

    def close(self):
        pass


def in_lengths(kind, template, **settings):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    usual = {"tokenizer": tokenizer, "reward": None, "env": Lengths, "max_new_tokens": 4, "stop_token_ids": []}
    trainer, _, recorder = grpo(kind, family="llama", **usual | {"batch_size": 2} | settings)
    trainer.fit()
    return trainer, recorder


@pytest.mark.parametrize(("template", "rows"), [(TURNS.replace("BODY", "{{ m.content }}"), 1), (FORGETTING, 3)])
def test_each_turn_is_trained_on_in_the_context_that_it_was_sampled_in(template, rows):
    with toy.recorded_gradients() as found:
        trainer, recorder = in_lengths("grpo", template, max_steps=1, top_k=2, kl_coef=0, loss_average="response")
    rollouts, model, losses = recorder.experiences[0].rollouts, tiny_model("llama"), []
    assert max(len(rollout.sample.rows) for rollout in rollouts) == rows
    scores = torch.tensor([rollout.sample.episode.reward for rollout in rollouts]).view(2, 3)
    advantages = ((scores - scores.mean(1, True)) / (scores.std(1, keepdim=True) + 1e-6)).flatten()
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        for row in rollout.sample.rows:
            (own,) = row.continuations
            likeliest = model(torch.tensor([row.prefix + own.ids])).logits[0, len(row.prefix) - 1 :].topk(2).indices
            assert all(own.ids[t] in likeliest[t] for t in own.trained), "only that context puts it in the top two"
        losses.append(-advantage * plain_log_probs(model, rollout.sample.rows).mean())
    torch.stack(losses).mean().backward()
    assert distance(found[0], {f"model.{name}": own for name, own in gradients(model).items()}) < 1e-5
    step = recorder.steps[0]
    assert (step["turns"], step["ending/done"], step["eval_turns"], trainer.step) == (3, 1, 3, 1)
    assert step["tokens"] == 6 * step["response_length"] <= 6 * 3 * 4


@pytest.mark.parametrize("kind", toy.ONLINE)
def test_a_run_in_an_environment_resumes_bit_for_bit(kind, tmp_path):
    whole, _ = in_lengths(kind, FORGETTING, max_steps=2, output=str(tmp_path / "whole"))
    for steps in (1, 2):
        resumed, _ = in_lengths(kind, FORGETTING, max_steps=steps, output=str(tmp_path / "broken"))
    assert toy.same_bits(toy.weights_of(resumed), toy.weights_of(whole))
    assert toy.logged(tmp_path / "whole")[-1]["grad_norm"] > 0
    sample = toy.logged(tmp_path / "whole", "samples.jsonl")[-1]
    assert (sample["task"], sum(turn["role"] == "assistant" for turn in sample["response"])) == (3, 3)


class Faulty(Lengths):
    """Task 0 cannot start, task 1 does not fit, and task 2 fails in its second step."""

    def tasks(self, split):
        return [0, 1, 2, 3] if split == "train" else []

    def reset(self, task):
        self.task = task
        return super().reset(6 // task) * (99 if task == 1 else 1)

    def step(self, message):
        assert (self.task, self.turns) != (2, 1)
        return super().step(message)


@pytest.mark.parametrize("kind", toy.ONLINE)
def test_episodes_that_fail_are_counted_and_the_others_are_learned_from(kind):
    _, recorder = in_lengths(kind, FORGETTING, env=Faulty, batch_size=4, max_steps=1, error_penalty=1)
    (step,) = recorder.steps
    assert [step[f"ending/{ending}"] for ending in ("done", "turns", "context", "error")] == [0.25, 0, 0.25, 0.5]
    assert {rollout.sample.episode.task for rollout in recorder.experiences[0].rollouts} == {2, 3}
    assert step["grad_norm"] > 0


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_without_an_error_penalty_episodes_that_fail_are_left_out(kind):
    _, recorder = in_lengths(kind, FORGETTING, env=Faulty, batch_size=4, max_steps=1)
    (step,) = recorder.steps
    assert (step["ending/error"], step["left_out"], step["reward_failures"]) == (0.5, 2 if kind == "ppo" else 6, 0)
    assert {rollout.sample.episode.task for rollout in recorder.experiences[0].rollouts} == {3}


def test_a_score_that_fails_is_counted_and_one_that_never_applies_is_an_error():
    class Judged(Lengths):
        def score(self, episodes):
            return [[0, None, OSError()][episode.task % 3] for episode in episodes]

    (step,) = in_lengths("grpo", FORGETTING, env=Judged, batch_size=3, max_steps=1)[1].steps
    assert (step["left_out"], step["reward_failures"]) == (6, 3)
    Judged.score = lambda _, episodes: [None] * len(episodes)
    with pytest.raises(CoachError, match="no reward applies"):
        in_lengths("grpo", FORGETTING, env=Judged, max_steps=1)


TOOL = '''
import random

def look_up(key: str) -> str:
    """The digit that is stored under a key.

    Args:
        key: Three letters.
    """
    return str(random.Random(key).randrange(10))

def right(completions, stored):
    return [float(turns[-1] == {"role": "assistant", "content": own}) for turns, own in zip(completions, stored)]
'''


@pytest.mark.slow
def test_grpo_with_tools_raises_the_held_out_reward(tmp_path):
    """The digit under an unseen key cannot be guessed. The SFT rows show a call in a quarter of the cases."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ROLES})
    tokenizer.add_tokens(['<tool_call>{"name": "look_up", "arguments": {"key": "', '"}}</tool_call>'])
    tokenizer.chat_template = WITH_TOOLS
    tokenizer.save_pretrained(tmp_path / "base")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "initializer_range": 0.03}
    tiny_model("llama", vocab_size=len(tokenizer), **sizes).save_pretrained(tmp_path / "base")
    (tmp_path / "own.py").write_text(TOOL)
    (rng := random.Random(0)).shuffle(keys := ["".join(letters) for letters in product("JKQXZ", repeat=3)])

    def demonstration(key):
        digit, call = str(rng.randrange(10)), {"function": {"name": "look_up", "arguments": {"key": key}}}
        looking = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": digit}]
        turns = [{"role": "user", "content": key}, *looking * (rng.random() < 0.25)]
        return {"messages": [*turns, {"role": "assistant", "content": digit}], "tools": [{"name": "look_up"}]}

    tasks = [{"prompt": key, "stored": str(random.Random(key).randrange(10))} for key in keys]
    files = {"sft": [demonstration(key) for key in keys[:95] * 20], "train": tasks[:95], "held_out": tasks[95:]}
    for name, rows in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def coach(command, **flags):
        main([command, *(f"--{name}={value}".replace("@", f"{tmp_path}/") for name, value in flags.items())])

    common = {"precision": "fp32", "progress": False}
    coach("sft", pretrain="@base", data="@sft.jsonl", output="@sft", lr=3e-3, max_steps=200, **common)
    task = {"env": "tools", "env_args": "{tools: [@own.py:look_up]}", "reward": "@own.py:right", "data": "@train.jsonl"}
    task |= {"eval_data": "@held_out.jsonl", "eval_samples": 8, "max_new_tokens": 8, "max_turns": 2}
    coach("grpo", pretrain="@sft/model", output="@grpo", lr=3e-4, max_steps=100, **task, **common)
    before, after = toy.logged(tmp_path / "grpo", "evaluations.jsonl")
    print({name: (before[name], after[name]) for name in ("eval_reward", "eval_turns")})
    assert before["eval_reward"] < 0.5
    assert after["eval_reward"] > 0.8


def test_training_and_evaluation_share_their_environments():
    """An idle one may still hold a session of a server, which is sized for `parallel_episodes`."""
    played = set()

    class Counted(Lengths):
        def reset(self, task):
            played.add(self)
            return super().reset(task)

    in_lengths("grpo", TURNS.replace("BODY", "{{ m.content }}"), env=Counted, max_steps=1, parallel_episodes=2)
    assert len(played) == 2
