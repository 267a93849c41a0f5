import asyncio
import multiprocessing
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from coach import CoachError
from coach.config.rollouts import ScoringConfig
from coach.config.training import OnlineConfig
from coach.data import load_prompts
from coach.models import Actor, RewardModel
from coach.rewards import Reward, base, load_reward, timeouts
from coach.rewards.rules import TAGS
from coach.rollouts.responders import Responder
from coach.rollouts.statistics import summarise
from coach.sampling import ActorSampler, Response
from coach.strategies.world import World
from tests.rewards.test_rules import CHATML, KK_ROW, ROLES, answered
from tests.tiny import tiny_model, tiny_tokenizer

ROWS = [{"prompt": text, "answer": 1} for text in ("a", "b", "c")]
SKIP = {"on_reward_error": "skip"}


def respond(tokenizer, rewards, rows=ROWS, texts=("1", "2"), world=None, finished=True, **scoring):
    """The scored samples of a policy that answers each row with `texts`."""
    config, actor = OnlineConfig(num_samples=len(texts), **scoring), Actor(tiny_model("gpt2", vocab_size=320))
    strategy = SimpleNamespace(world=world or World.alone(), seed=0)
    options = {
        "tokenizer": tokenizer,
        "config": config,
        "strategy": strategy,
        "sampler": ActorSampler(actor, tokenizer),
    }
    responder = Responder(actor, list(map(load_reward, rewards)), **options)
    written = [(*tokenizer(text)["input_ids"], *[0] * finished) for text in texts] * len(rows)
    responses = [Response(number, ids, [0] * len(ids), finished, 0) for number, ids in enumerate(written)]
    with mock.patch("coach.rollouts.responders.sample", return_value=responses):
        return responder.score(responder.draw(load_prompts(rows, None, tokenizer, config, seed=0)[0], "train", 0))


def failing_on_b(trouble, is_async=False):
    def flaky(prompts):
        if "b" in prompts:
            trouble()
        return [1] * len(prompts)

    async def wrapped(prompts):
        return await asyncio.to_thread(flaky, prompts)

    return wrapped if is_async else flaky


def spin():
    while True:
        try:
            sum(range(1000))
        except Exception:
            continue


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("form", ["verl", "messages that hold ChatML", "template"])
def test_the_prompts_open_think_counts_and_the_tags_survive_decoding(form, special):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(TAGS), special_tokens=special)
    row = KK_ROW | {"prompt": [{"role": "user", "content": "Who?" if form == "template" else CHATML}]}
    if form == "template":
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}A:<think>\n"
    if form == "messages that hold ChatML":
        del row["data_source"]
    texts = [answered(ROLES), "<think>" + answered(ROLES)]
    samples = respond(tokenizer, ["kk"], [row], texts)
    assert [(one.text, one.score, one.level) for one in samples] == [(texts[0], 3, 1), (texts[1], -3, 4)]


def test_a_mixed_file_gets_each_rows_own_rule_and_level(tokenizer):
    rows = [KK_ROW | {"prompt": CHATML}, {"prompt": "Sum?", "data_source": "openai/gsm8k", "answer": 7}]
    samples = respond(tokenizer, ["kk", "gsm8k", lambda completions: [10] * 4], rows, [answered(ROLES), "7"])
    assert [(one.score, one.level) for one in samples] == [(13, 1), (7, 4), (10, 2), (11, 1)]
    assert samples[0].scores == {"kk": 3, "gsm8k": None, "lambda": 10}


def test_async_functions_run_side_by_side_and_beside_plain_ones(tokenizer):
    barrier, met, calls = asyncio.Barrier(6), threading.Event(), []

    async def one(prompts):
        calls.append(prompts)
        await asyncio.wait_for(barrier.wait(), 10)  # passes only once both rewards are at work on all three prompts
        met.set()
        return [1, 2]

    class Other:
        async def __call__(self, prompts):
            return await one(prompts)

    samples = respond(tokenizer, [lambda completions: [10 * met.wait(10)] * 6, one, Other()])
    assert [sample.score for sample in samples] == [12, 14] * 3
    assert sorted(calls) == [[text] * 2 for text in "aabbcc"]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_stops_the_run_naming_the_sample_or_leaves_its_prompt_out(tokenizer, is_async, caplog):
    rewards = [failing_on_b(lambda: 1 / 0, is_async), "gsm8k"]
    with pytest.raises(CoachError, match=r"(?s)raised ZeroDivisionError.*'1', or one of 1 more, of the prompt 'b'"):
        respond(tokenizer, rewards)
    samples = respond(tokenizer, rewards, **SKIP)
    fine, lost = [(2, 1, False), (1, 2, False)], [(None, None, True)] * 2
    assert [(one.score, one.level, one.failed) for one in samples] == fine + lost + fine
    assert "2 of 6 samples are left out, the first because the reward" in caplog.text


@pytest.mark.parametrize(
    ("trouble", "is_async"),
    [
        (lambda: time.sleep(600), False),
        (spin, False),
        (lambda: re.match("(a+)+b", "a" * 99), False),
        (lambda: time.sleep(600), True),
    ],
)
def test_a_function_that_hangs_is_left_behind(tokenizer, trouble, is_async):
    alarm = signal.getsignal(signal.SIGALRM)
    samples = respond(tokenizer, [failing_on_b(trouble, is_async)], reward_timeout=0.3, reward_retries=0, **SKIP)
    assert [one.score for one in samples] == [1, 1, None, None, 1, 1]
    assert signal.getsignal(signal.SIGALRM) is alarm


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
def test_an_exit_or_a_cancellation_in_a_function_is_a_failure(tokenizer, error):
    def plain(prompts):
        raise error

    async def awaited(prompts):
        raise error

    for function in (plain, awaited):
        with pytest.raises(CoachError, match=f"raised {error.__name__}"):
            respond(tokenizer, [function])


def test_a_time_limit_stops_the_run_naming_the_sample(tokenizer):
    with pytest.raises(CoachError, match=r"flaky passed the reward_timeout of 0.2 s\non .* of the prompt 'b'"):
        respond(tokenizer, [failing_on_b(lambda: time.sleep(600))], reward_timeout=0.2, reward_retries=0)


def test_a_hung_thread_does_not_block_the_exit():
    module = f"runpy.run_path({timeouts.__file__!r})"  # an import of its package would take torch's seconds
    script = f"import asyncio, runpy, time; {module}['AsyncCall'](lambda: asyncio.to_thread(time.sleep, 600))"
    script += "; time.sleep(0.1)"
    done = subprocess.run([sys.executable, "-c", script], timeout=60, capture_output=True, check=True)
    assert not done.stderr


def test_one_sample_can_fail_alone(tokenizer):
    class Own(Reward):
        name = "own"

        def __call__(self, prompts, completions, **columns):
            return [OSError("no judge") if pair == ("b", "2") else 1 for pair in zip(prompts, completions, strict=True)]

    assert [one.failed for one in respond(tokenizer, [Own()], **SKIP)] == [False] * 3 + [True] + [False] * 2
    with pytest.raises(CoachError, match="own raised OSError: no judge\non the completion '2' of the prompt 'b'"):
        respond(tokenizer, [Own()])


def test_a_row_without_ground_truth_can_be_skipped_but_a_broken_contract_cannot(tokenizer):
    assert [one.score for one in respond(tokenizer, ["gsm8k"], [ROWS[0], {"prompt": "b"}], **SKIP)] == [
        1,
        0,
        None,
        None,
    ]
    for function, message in ((lambda completions: [1], "returned 1"), (lambda prompts: [1, torch.nan], "gave NaN")):
        with pytest.raises(CoachError, match=message):
            respond(tokenizer, [function], **SKIP)


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_each_prompt_is_in_one_call_with_all_columns_on_any_number_of_ranks(tokenizer, ranks):
    calls, shares, rows = [], [{}] * ranks, [*ROWS[:2], ROWS[2] | {"rare": 5}]

    def reward(prompts, rare):
        calls.append(prompts)
        return [(own or 1) / ("b" not in prompts) for own in rare]

    class Turns(SimpleNamespace):  # the ranks one after another; the last has all shares
        warn = World.warn

        def each(self, work):
            shares[self.rank] = work()
            if self.rank + 1 < ranks:
                raise StopIteration
            return shares

    for rank in range(ranks - 1):
        with pytest.raises(StopIteration):
            respond(tokenizer, [reward], rows, world=Turns(rank=rank, size=ranks), **SKIP)
    samples = respond(tokenizer, [reward], rows, world=Turns(rank=ranks - 1, size=ranks), **SKIP)
    assert [one.score for one in samples] == [1, 1, None, None, 5, 5]
    assert sorted(calls) == [["a", "a"], *[["b", "b"]] * 3, ["c", "c"]]


@pytest.mark.slow
def test_a_split_reward_model_and_a_failing_function_score_as_on_one_rank(on_ranks):
    for split, alone in on_ranks("tests.rewards.rank_cases", 2)("scores"):
        assert [score is None for score in split] == [False, False, True, True, False, False]
        assert split == pytest.approx(alone, abs=1e-4)


def test_settings_without_effect_are_refused(tokenizer):
    model = RewardModel(tiny_model("gpt2"))
    for reward, scoring, message in (
        ("gsm8k", {"normalize_reward": True}, "no reward is a reward model"),
        (model, {"normalize_reward": True}, "which `coach rm` stores"),
        (model, {"reward_timeout": 1}, "reward_timeout has no effect"),
        ("gsm8k", {"reward_retries": 0}, "reward_retries has no effect"),
        (model, SKIP, "on_reward_error has no effect"),
    ):
        with pytest.raises(CoachError, match=message):
            respond(tokenizer, [reward], **scoring)


@pytest.mark.parametrize("rule", ["gsm8k", "math"])
def test_a_response_that_was_cut_off_has_no_answer(tokenizer, rule):
    rows, texts = [{"prompt": "Eggs?", "answer": 18}], ["She has 18 eggs at first, and then we must", "\\boxed{18}"]
    rewards = [rule, lambda completion_finished: [10 * one for one in completion_finished]]
    assert [(one.score, one.level) for one in respond(tokenizer, rewards, rows, texts, finished=False)] == [(0, 3)] * 2
    assert respond(tokenizer, rewards, rows, texts)[1].score == 11


@pytest.mark.parametrize(
    ("opening", "opens", "closes"),
    [
        ("<think>\n", "", "</think>"),
        ("", "[THINK]", "[/THINK]"),
        ("", "<|channel>thought\n", "<channel|>"),
        ("", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_thought_is_no_answer_also_if_its_marks_are_special_tokens(opening, opens, closes):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(re.findall(r"<[^>]+>|\[/?THINK\]", opening + opens + closes), special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}A:" + opening
    texts = [f"{opens}#### 12", f"{opens}#### 12{closes}It is 15", f"{opens}#### 15{closes}12"]
    samples = respond(tokenizer, ["gsm8k"], [{"prompt": [{"role": "user", "content": "?"}], "answer": 12}], texts)
    assert [one.level for one in samples] == [3, 2, 1]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("failures", "retries", "calls"), [(2, 2, 3), (3, 2, 3), (1, 0, 1)])
def test_failed_prompts_are_tried_twice_more_after_a_pause(tokenizer, monkeypatch, is_async, failures, retries, calls):
    pauses, seen, others = [], [], []
    monkeypatch.setattr(base, "PAUSES", (2, 8))
    monkeypatch.setattr(base, "time", SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic))
    flaky = failing_on_b(lambda: seen.append(1) or 1 / (len(seen) > failures), is_async)
    rewards = [flaky, lambda prompts: others.extend(prompts) or [0] * len(prompts)]
    if failures < calls:
        samples = respond(tokenizer, rewards, reward_retries=retries)
        assert [one.score for one in samples] == [1] * 6
        assert summarise(samples)["retried_rewards"] == (2 if is_async else 6), "a plain function had failed on all"
        assert others == list("aabbcc")
    else:
        with pytest.raises(CoachError, match="ZeroDivisionError"):
            respond(tokenizer, rewards, reward_retries=retries)
    assert (len(seen), [pause for pause in pauses if pause > 1]) == (calls, [2, 8][:retries])


def test_a_retry_keeps_the_scores_that_a_prompt_has(tokenizer):
    answers = iter([[1, OSError()], [OSError(), 2]])
    assert [one.score for one in respond(tokenizer, [lambda prompts: next(answers)], ROWS[:1])] == [1, 2]


def test_no_retry_begins_while_the_earlier_call_still_runs(tokenizer):
    released, calls, events = threading.Event(), Counter(), []

    def hang(prompts):
        calls[prompts[0]] += 1
        return released.wait(60) and [1, 1]

    async def in_a_thread(prompts):
        return await asyncio.to_thread(hang, prompts)

    assert all(one.failed for one in respond(tokenizer, [in_a_thread], ROWS[:1], reward_timeout=0.1, **SKIP))
    released.set()
    assert calls == {"a": 1}

    async def slow():
        events.append("begin")
        await asyncio.sleep(0.1)
        events.append("end")
        return 1

    async def failing_once():
        return 1 / (len(events) > 1)

    async def gathered(prompts):
        return await asyncio.gather(slow(), failing_once())  # which leaves `slow` running when the other raises

    assert [one.score for one in respond(tokenizer, [gathered], ROWS[:1])] == [1, 1]
    assert events == ["begin", "end"] * 2


def test_a_call_that_was_interrupted_is_tried_again(tokenizer):
    naps = [0, 600]
    samples = respond(tokenizer, [failing_on_b(lambda: time.sleep(naps.pop()))], reward_timeout=0.3)
    assert ([one.score for one in samples], naps) == ([1] * 6, [])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("settings", [{}, SKIP])
def test_a_reward_that_never_returns_ends_the_run(tokenizer, is_async, settings):
    with pytest.raises(CoachError, match=r"the reward \w+ has completed nothing for 0.3 seconds.*stall_timeout"):
        respond(tokenizer, [failing_on_b(lambda: time.sleep(600), is_async)], stall_timeout=0.3, **settings)
    assert [ScoringConfig().stall_seconds(seconds) for seconds in (None, 600, 7200)] == [3600, 3600, 14400]


def test_a_reward_that_keeps_completing_calls_has_no_limit(tokenizer):
    turn = asyncio.Lock()

    async def steady(prompts):
        async with turn:
            await asyncio.sleep(0.05)
        return [1, 1]

    rows = [{"prompt": f"p{number}"} for number in range(30)]
    assert [one.score for one in respond(tokenizer, [steady], rows, stall_timeout=1)] == [1] * 60


def timer_state(_):
    return signal.getsignal(signal.SIGVTALRM), signal.getitimer(signal.ITIMER_VIRTUAL)


def test_a_rewards_processes_have_neither_the_timer_nor_its_handler(tokenizer):
    def forking(prompts):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return [state == (signal.SIG_DFL, (0, 0)) for state in pool.map(timer_state, prompts)]

    assert [one.score for one in respond(tokenizer, [forking])] == [1] * 6


def test_a_function_gets_reasoning_in_the_templates_syntax_apart():
    tokenizer, seen = tiny_tokenizer(), []
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    thought = "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"
    turn = "{{ m.role }}:" + thought + "{{ m.content }}<eos>"
    tokenizer.chat_template = (
        "{% for m in messages %}" + turn + "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    rewards = [lambda completions: seen.extend(completions) or [0, 0], "gsm8k"]
    rows = [{"prompt": [{"role": "user", "content": "?"}], "answer": 12}]
    assert [one.score for one in respond(tokenizer, rewards, rows, ["[THINK]15[/THINK]12", "[THINK]12"])] == [1, 0]
    assert [(one["reasoning_content"], one["content"]) for (one,) in seen] == [("15", "12"), ("12", "")]
