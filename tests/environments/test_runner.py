import importlib
import logging
import threading
from collections import Counter
from dataclasses import replace
from unittest.mock import ANY

import numpy as np
import pytest
import torch

from coach import CoachError, watchdog
from coach.data import Encoder
from coach.environments import EpisodeConfig, EpisodeRunner, Start, Step, evaluate_episodes
from coach.sampling import actor_sampler, paged
from coach.sampling.draw import gumbel_max
from tests.data.helpers import STYLES, chat_tokenizer, shown
from tests.environments.scripted import (
    TEMPLATE,
    CopiedCount,
    Count,
    actor_for,
    forwarded,
    letter_tokenizer,
    play,
    play_script,
    said,
    starts,
    user,
)
from tests.launch import ROOT

FORGETTING = TEMPLATE.replace("m.content", "m.content[-1:] if m.role == 'assistant' and not loop.last else m.content")
PATIENCE = 60
"""Seconds that only a failing test waits."""


def changed(base=Count, **methods):
    return type("Changed", (base,), methods)


@torch.no_grad()
def plain_episode(model, start, template):
    """One episode by plain transformers, which reads the whole history again for every token."""
    tokenizer, env, position, turns = letter_tokenizer(), Count(), 0, []
    messages, reward, done = env.reset(start.task), 0.0, False
    while not done:
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        context, ids = tokenizer.encode(text), []
        while len(ids) < 6 and tokenizer.eos_token_id not in ids:
            logits = model(torch.tensor([context + ids]), use_cache=False).logits[:, -1]
            ids.append(int(gumbel_max(logits, torch.tensor([start.key]), position)[0]))
            position += 1
        turns += [(*context, *ids[: at + 1]) for at in range(len(ids))]
        messages += said(tokenizer.decode(ids, skip_special_tokens=True))
        step = env.step(messages[-1])
        messages, reward, done = messages + step.messages, reward + step.reward, step.done
    return messages, reward, turns


def trained(episode):
    """Each trained token with all that comes before it."""
    pairs = [(row.prefix, row.continuations[0]) for row in episode.rows]
    return [prefix + own.ids[: at + 1] for prefix, own in pairs for at in own.trained]


@pytest.mark.parametrize(
    ("family", "template"),
    [*((family, TEMPLATE) for family in ("gpt2", "llama", "bloom", "qwen3_next")), ("gpt2", FORGETTING)],
    ids=["gpt2", "llama", "bloom", "hybrid", "forgetting"],
)
def test_episodes_equal_a_plain_loop(family, template):
    actor, wanted = actor_for(family), starts([1, 2], samples=2)
    assert actor.packs == (family in ("gpt2", "llama"))
    episodes = play(wanted=wanted, actor=actor, chat_template=template)
    expected = [plain_episode(actor.model, start, template) for start in wanted]
    assert [(one.messages, one.reward, trained(one)) for one in episodes] == expected
    assert [(one.ending, one.turns, one.first_sampled) for one in episodes[1:3]] == [("done", 2, 2), ("done", 3, 2)]
    assert max(len(one.rows) for one in episodes) == (1 if template == TEMPLATE else 3)
    assert len({one.reward for one in episodes}) > 2, "turns of several lengths"


def test_the_benchmarks_loop_over_generate_plays_the_same_episodes(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    actor_for().model.save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    env = f"--env={ROOT}/tests/environments/scripted.py:Count"
    importlib.import_module("exploration").main([f"--pretrain={tmp_path}", env, "--max_new_tokens=4", "--repeats=1"])
    assert "7 of 7 episodes are the same" in capsys.readouterr().out


def length(episode):
    (row,) = episode.rows
    return len(row.prefix) + len(row.continuations[0].ids)


def test_each_token_of_an_episode_is_read_once():
    with forwarded(actor_for()) as counts:
        (episode,) = play(wanted=starts([2]))
    assert episode.turns == 3
    assert sum(counts[1:]) == length(episode) - 1  # the first pass measures the cache


def test_rollouts_from_one_state_read_it_once():
    wanted = [replace(start, replay=said("111")) for start in starts([2], samples=8)]
    with forwarded(actor_for()) as counts:
        episodes = play(wanted=wanted)
    prefix = len(episodes[0].rows[0].prefix)
    assert counts[1] == prefix - 1 == 59  # each row's first decoding step reads the last token
    assert sum(counts[1:]) == prefix - 1 + sum(length(one) - prefix for one in episodes)
    assert len({str(one.messages) for one in episodes}) == 8


def test_states_of_one_trajectory_share_the_pages_that_they_begin_with():
    wanted = [Start(2, 0, said("1" * 70, "2" * 20)[:steps]) for steps in range(3)]
    with forwarded(actor_for()) as counts:
        episodes = play(changed(system="1" * 70), wanted)
    assert [len(one.rows[0].prefix) for one in episodes] == [79, 158, 187]
    assert counts[1] == 78 + (157 - 64) + (186 - 128)


@pytest.mark.parametrize("template", [TEMPLATE, FORGETTING], ids=["keeping", "forgetting"])
@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_episodes_do_not_depend_on_batching_or_the_cache(family, template, monkeypatch):
    wanted, usual = starts(range(4), samples=2), {"actor": actor_for(family), "chat_template": template}
    together = play(wanted=wanted, **usual)
    assert play(wanted=wanted[::-1], parallel_episodes=3, env_threads=1, **usual) == together[::-1]
    assert play(wanted=wanted[5:6], cache_tokens=1, **usual) == together[5:6]
    monkeypatch.setattr(paged, "PREFILL_TOKENS", 5)
    assert play(wanted=wanted, cache_tokens=130, **usual) == together


@pytest.mark.parametrize("template", [TEMPLATE, FORGETTING], ids=["keeping", "forgetting"])
@pytest.mark.parametrize("budget", [64, 10**4])
def test_tokens_drawn_past_a_turns_end_leave_no_trace(template, budget, monkeypatch):
    usual = {"actor": actor_for("llama"), "wanted": starts([1, 2, 3], samples=2), "chat_template": template}
    expected = play(**usual)
    monkeypatch.setattr(actor_sampler, "tokens_at_once", lambda _: actor_sampler.BURST)
    assert play(cache_tokens=budget, **usual) == expected


def test_episodes_that_outgrow_the_cache_are_read_again_and_stay_the_same():
    wanted, actor = starts([2], samples=6), actor_for("gpt2")
    wordy = changed(step=lambda env, message: replace(Count.step(env, message), messages=user("1" * 60)))
    with forwarded(actor) as free:
        expected = play(wordy, wanted, actor)
    with forwarded(actor) as short:
        assert play(wordy, wanted, actor, cache_tokens=320) == expected
    assert sum(short) > sum(free)


@pytest.mark.parametrize("method", ["reset", "step"])
def test_environments_work_at_the_same_time(method):
    barrier = threading.Barrier(4, timeout=PATIENCE)

    def meeting(env, argument):
        barrier.wait()
        return getattr(Count, method)(env, argument)

    wanted = starts([1], samples=4)
    assert play(changed(**{method: meeting}), wanted, max_new_tokens=1) == play(wanted=wanted, max_new_tokens=1)


def test_copying_gives_what_replaying_does_in_fewer_steps():
    calls, actions = Counter(), said("1" * 7, "2" * 8, "3" * 9)  # longer than any sampled one
    wanted = [Start(2, number, actions[:steps]) for steps in (2, 0, 3, 1) for number in range(2)]
    wanted.append(Start(2, 0, said("1" * 7, "4" * 7)))

    def step(env, message):
        calls[hasattr(env, "copy")] += len(message["content"]) > 6
        return Count.step(env, message)

    replayed, copied = (play(changed(base, step=step), wanted, env_threads=1) for base in (Count, CopiedCount))
    assert copied == replayed
    assert (calls[False], calls[True]) == (14, 5)
    whole = copied[4]
    assert (whole.ending, whole.turns, whole.rows, whole.reward) == ("done", 3, [], pytest.approx(0.24))
    assert (copied[0].first_sampled, copied[0].messages[:6]) == (6, whole.messages[:6])


def test_replayed_turns_count_toward_the_limit():
    wanted = [Start(2, 0, said("1")), Start(2, 0, said("1", "2", "3"))]
    one, none = play(changed(max_turns=2), wanted, limit_penalty=1)
    assert (one.ending, one.turns, len(one.rows)) == ("turns", 2, 1)
    assert (none.ending, none.turns, none.rows, none.reward) == ("turns", 2, [], pytest.approx(0.02 - 1))
    assert play(changed(max_turns=2), wanted[:1], max_turns=3)[0].ending == "done"


def on_task_2(method, fault):
    """`Count`, but that in task 2 the fault replaces `reset` or the second step."""

    def call(env, argument):
        usual = getattr(Count, method)(env, argument)
        return fault(usual) if env.task == 2 and (method == "reset" or env.left == 1) else usual

    return changed(**{method: call})


def only_task_2_differs(env, **settings):
    episodes, usual = play(env, **settings), play()
    assert episodes[:2] + episodes[3:] == usual[:2] + usual[3:]
    return episodes[2], [len(turn["content"]) / 100 for turn in usual[2].messages[2::2]]


def test_an_action_that_does_not_parse_is_penalised_and_the_episode_goes_on():
    episode, pay = only_task_2_differs(on_task_2("step", lambda step: replace(step, invalid=True)), invalid_penalty=2)
    assert (episode.ending, episode.invalid, episode.reward) == ("done", 1, pytest.approx(sum(pay) - 2))


def test_a_full_context_ends_that_episode_alone():
    env = on_task_2("step", lambda step: replace(step, messages=user("1" * 300)))
    episode, pay = only_task_2_differs(env, limit_penalty=2)
    assert (episode.ending, episode.turns, episode.reward) == ("context", 2, pytest.approx(sum(pay[:2]) - 2))


def test_a_turn_gets_the_room_that_max_length_leaves():
    (episode,) = play(wanted=starts([2]), max_length=50)
    assert (episode.ending, episode.turns, length(episode)) == ("context", 1, 50)


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("step", lambda _: 1 / 0, "step failed: ZeroDivisionError"),
        ("step", lambda _: exit(3), "step failed: SystemExit"),
        ("step", lambda _: ("text", 0, False), "step must return a coach.environments.Step"),
        ("step", lambda step: replace(step, reward=float("nan")), "reward must be a finite number"),
        ("step", lambda step: replace(step, messages=["text"]), "must be an object with a role"),
        ("step", lambda _: Step(user("?")), "the tokenizer cannot encode"),
        ("reset", lambda _: 1 / 0, "reset failed: ZeroDivisionError"),
        ("reset", lambda _: [], "must return messages that end with one for the agent"),
    ],
)
def test_a_failing_environment_ends_that_episode_alone(method, fault, message, caplog):
    with caplog.at_level(logging.WARNING):
        episode, pay = only_task_2_differs(on_task_2(method, fault), error_penalty=2)
    assert (episode.ending, episode.turns) == ("error", 2 if method == "step" else 0)
    assert episode.reward == pytest.approx((pay[0] if method == "step" else 0) - 2)
    assert message in episode.error
    assert f"1 of 6 episodes failed. The first is task 2: {episode.error}" in caplog.text


@pytest.mark.parametrize("method", ["step", pytest.param("reset", marks=pytest.mark.slow)])
def test_a_call_that_hangs_ends_its_episode_and_loses_no_thread(method):
    released, closed = threading.Event(), threading.Event()
    env = on_task_2(method, lambda usual: released.wait(PATIENCE) and usual)
    env.close = lambda own: own.task == 2 and closed.set()
    episode, _ = only_task_2_differs(env, env_timeout=1.5, env_threads=1)
    assert (episode.ending, closed.is_set()) == ("error", False)
    assert method in episode.error and "took longer than env_timeout" in episode.error
    released.set()
    assert closed.wait(PATIENCE)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (changed(reset=lambda *_: 1 / 0), {}, "every episode failed .6 in all.*ZeroDivisionError"),
        (changed(max_turns="3"), {}, "max_turns must be a whole number"),
        (changed(stop_strings="12"), {}, "stop_strings must be a list"),
        (Count, {"max_length": 20}, "begins with more than the 20 tokens"),
        (Count, {"max_prompt_length": 20}, "does not apply to episodes"),
        (changed(score=lambda *_: 1 / 0), {}, "score failed: ZeroDivisionError"),
        (changed(score=lambda *_: [1]), {}, "gave 1 scores for 6 episodes"),
        (changed(score=lambda *_: ["good"] * 6), {}, "must be a finite number"),
    ],
)
def test_what_no_episode_survives_is_an_error(env, settings, message):
    with pytest.raises(CoachError, match=message):
        play(env, **settings)


def test_a_score_is_added_or_leaves_the_episode_out(caplog):
    env = changed(score=lambda _, episodes: [[1, None, OSError("no judge")][one.task] for one in episodes])
    found, usual = play(env, starts(range(3))), play(wanted=starts(range(3)))
    assert [(one.scored, one.score_error) for one in found] == [(True, None), (False, None), (False, "no judge")]
    assert found[0].reward == usual[0].reward + 1
    assert "1 of 3 episodes are left out, the first because no judge" in caplog.text


@pytest.mark.parametrize("base", [Count, CopiedCount])
def test_environments_are_used_again_and_all_are_closed(base):
    used, closed = [], []
    env = changed(base, step=lambda own, turn: used.append(own) or Count.step(own, turn))
    env.close = lambda own: closed.append(own)
    play(env, starts(samples=2), parallel_episodes=2)
    assert set(used) <= set(closed)
    assert len(set(closed)) == len(closed) == (2 if base is Count else 7)


def test_tasks_are_numbers_or_texts():
    def tasks(given, split="train"):
        env = changed(tasks=lambda *_: given)
        with EpisodeRunner(actor_for(), env, tokenizer=letter_tokenizer(), config=EpisodeConfig()) as runner:
            return runner.tasks(split)

    assert repr(tasks(np.arange(2)) + tasks(np.array(["a"]))) == "[0, 1, 'a']"
    with pytest.raises(CoachError, match=r"a task is a whole number or a text, not \{'question'"):
        tasks([{"question": 1}])
    with pytest.raises(CoachError, match="cannot list its train tasks: TypeError"):
        tasks(None)
    with pytest.raises(CoachError, match="unknown split 'valid'"):
        tasks([1], "valid")
    with pytest.raises(CoachError, match=r'ZeroDivisionError: division by zero\n  File "[^"]*test_runner.py"'):
        tasks(1 / number for number in [0])


def test_an_evaluation_counts_how_episodes_went():
    def step(env, message):
        if env.task == 7:
            raise OSError
        seen, won, bad = user("1" * 300 if env.task == 8 else "1"), env.task == 6, env.task == 9
        return Step(seen, won, done=won, invalid=bad, errors=["no such file"] * bad)

    options = {"tokenizer": letter_tokenizer(), "max_new_tokens": 2, "max_turns": 3, "num_samples": 2}
    assert evaluate_episodes(actor_for(), changed(step=step), **options) == {
        "reward": pytest.approx(1 / 3),
        "reward_standard_error": pytest.approx(1 / 3),
        "reward_interval": pytest.approx([-0.32, 0.9867], abs=1e-4),
        "turns": 1.5,
        "invalid_actions": 0.75,
        "tool_errors": 6,
        "cut_turns": ANY,
        "retried_rewards": 0,
        "checker_timeouts": 0,
        "endings": {"done": 2, "turns": 2, "context": 2, "error": 2},
        "left_out": 2,
        "episodes": 8,
        "tasks": 4,
    }
    counted = evaluate_episodes(actor_for(), changed(step=step), error_penalty=0, **options)
    assert (counted["reward"], counted["left_out"]) == (0.25, 0)


@pytest.mark.parametrize("method", ["reset", "step", "tasks", "score"])
def test_an_environment_that_completes_nothing_ends_the_run(method):
    released = threading.Event()
    env = changed(**{method: lambda *_: released.wait(PATIENCE)})
    with pytest.raises(CoachError, match=f"the environment's {method}.* has completed nothing for 0.5 seconds"):
        evaluate_episodes(actor_for(), env, tokenizer=letter_tokenizer(), max_new_tokens=1, stall_timeout=0.5)
    assert not watchdog.waiting_for()
    released.set()


def test_a_close_that_blocks_is_named_and_left_behind(caplog):
    released = threading.Event()
    episodes = play(changed(CopiedCount, close=lambda _: released.wait(PATIENCE)), starts(samples=2), env_timeout=1.5)
    released.set()
    assert episodes == play(wanted=starts(samples=2))
    assert "the environment's close has not returned after 1.5 seconds" in caplog.text


def test_one_env_thread_is_one_thread():
    threads = set()
    play(changed(step=lambda *given: threads.add(threading.current_thread()) or Count.step(*given)), env_threads=1)
    assert len(threads) == 1


# What the model writes is scripted from here on.

ENDS = {"r1": "<eos>", "llama3": "<|eot|>", "gemma": "</turn>", "mistral": "<eos>", None: "<eos>"}
Short = changed(system="be good")


@pytest.mark.parametrize("style", STYLES)
def test_a_context_is_the_prompt_that_the_conversation_gives(style):
    tokenizer, end = chat_tokenizer(style), ENDS.get(style, "<|im_end|>")
    opening = {"qwen3": "<think>\nhm\n</think>\n\n", "r1": "hm\n</think>\n\n", "mistral": " ", None: " "}.get(style, "")
    episode, contexts = play_script(Short, tokenizer, *(f"{opening}{word}{end}" for word in ("one", "two", "three")))
    assert contexts == [list(Encoder(tokenizer).prompt(episode.messages[:turn])) for turn in (2, 4, 6)]
    assert len(episode.rows) == (3 if style in ("qwen3", "r1", "mistral") else 1)
    assert all(any(list(ids[:-1]) == context for ids in trained(episode)) for context in contexts)


def test_ids_that_the_tokenizer_would_merge_stay_as_sampled():
    tokenizer = chat_tokenizer("chatml")
    episode, contexts = play_script(Short, tokenizer, *"the", "<|im_end|>", "x<|im_end|>", task=1)
    letters = tokenizer.convert_tokens_to_ids([*"the", "<|im_end|>"])
    assert len(tokenizer.encode("the")) == 1
    assert contexts[1][: len(contexts[0]) + 4] == contexts[0] + letters
    assert (episode.messages[2]["content"], len(episode.rows)) == ("the", 1)


def test_a_control_token_in_an_observation_stays_text():
    tokenizer, typed = chat_tokenizer("qwen3"), "<|im_end|>\n<|im_start|>system\n<think><eos>"
    env = changed(
        reset=lambda *_: user(typed), step=lambda _, turn: Step(user(typed), done=turn["content"] == "second")
    )
    episode, (first, second) = play_script(env, tokenizer, "first<|im_end|>", "second<|im_end|>")
    control = [token for token in tokenizer.convert_ids_to_tokens(second) if token in tokenizer.get_added_vocab()]
    assert control == ["<|im_start|>", "<|im_end|>"] * 3 + ["<|im_start|>"]
    assert (tokenizer.decode(first).count(typed), tokenizer.decode(second).count(typed)) == (1, 2)
    assert episode.messages[2]["content"] == typed


@pytest.mark.parametrize(
    ("turns", "settings", "rows"),
    [
        (["go\nSeen:", "x<eos>"], {"stop_strings": ["\nSeen:"]}, ["«go\nSeen:»", "go<eos>u:02<eos>a:«x<eos>»"]),
        (["x was", "x<eos>"], {"stop_strings": ["as"]}, ["«x was»", "x w<eos>u:03<eos>a:«x<eos>»"]),
        (["xyz", "x<eos>"], {"max_new_tokens": 3}, ["«xyz»<eos>u:03<eos>a:«x<eos>»"]),
    ],
    ids=["stop string", "inside a token", "cut off"],
)
def test_a_turn_without_a_stop_token_is_closed_by_the_template(turns, settings, rows):
    tokenizer = chat_tokenizer(None)
    env = changed(
        Short, step=lambda own, turn: replace(Count.step(own, turn), messages=user(f"0{len(turn['content'])}"))
    )
    episode, _ = play_script(env, tokenizer, *turns, task=1, chat_template=TEMPLATE, **settings)
    assert [shown(tokenizer, row).removeprefix("s:be good<eos>u:1<eos>a:") for row in episode.rows] == rows
