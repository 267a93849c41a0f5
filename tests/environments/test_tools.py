import json
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import pytest

from coach import CoachError
from coach.data import Encoder
from coach.environments import Start, load_environment
from coach.environments.calls import with_calls
from coach.rewards import load_reward
from tests.data.helpers import chat_tokenizer
from tests.environments.scripted import actor_for, play, play_script, writing


def add(a: int, b: int = 1) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b


async def echo(text: str) -> str:
    """Repeats.

    Args:
        text: Any.
    """
    return text


def seven(completions):
    return [float(turns[-1] == {"role": "assistant", "content": "7"}) for turns in completions]


def tools_env(tokenizer=None, **changes):
    usual = {"tools": [add, echo], "data": [{"prompt": "3 and 4?", "answer": "7"}], "reward": seven}
    return load_environment("tools", tokenizer=tokenizer or chat_tokenizer("chatml"), **usual | changes)


def episode_of(tokenizer, *turns, **changes):
    make = tools_env(tokenizer, **changes)
    return play_script(make, tokenizer, *turns, task=make().tasks("train")[0], max_turns=len(turns))


def hermes(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def calls_in(text):
    message = with_calls(text, tools_env()().tools if "<param" in text or "<arg_" in text else ())
    return message["content"], [tuple(call["function"].values()) for call in message.get("tool_calls", ())]


ADD, ECHO = ("add", {"a": 3}), ("echo", {"text": "5"})


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('So:\n<tool_call>\n{"name": "add", "arguments": {"a": 3}}\n</tool_call>', "So:", [ADD]),
        (f"{hermes('add', a=3)} and then {hermes('echo', text='5')} done", "", [ADD, ECHO]),
        ('<tool_call>{"name": "add", "arguments": "{\\"a\\": 3}"}', "", [ADD]),
        (hermes("echo", text="</tool_call>"), "", [("echo", {"text": "</tool_call>"})]),
        ('{"name": "add", "parameters": {"a": 3}}; {"name": "echo", "parameters": {"text": "5"}}', "", [ADD, ECHO]),
        ('<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 3}}', "", [ADD]),
        ('<function=add>{"a": 3}</function>', "", [ADD]),
        ('[TOOL_CALLS] [{"name": "add", "arguments": {"a": 3}}, {"name": "now"}]', "", [ADD, ("now", {})]),
        ('[TOOL_CALLS]add[ARGS]{"a": 3}[TOOL_CALLS]echo[CALL_ID]a1[ARGS]{"text": "5"}', "", [ADD, ECHO]),
        (
            "<tool_call>\n<function=add>\n<parameter=a>\n3\n</parameter>\n</function>\n</tool_call>\n"
            "<tool_call>\n<function=echo>\n<parameter=text>\n5\n</parameter>\n</function>\n</tool_call>",
            "",
            [ADD, ECHO],
        ),
        (
            "<function=f><parameter=a>True</parameter><parameter=b>[1]</parameter><parameter=c>\n x\ny\n</parameter>"
            "</function>",
            "",
            [("f", {"a": True, "b": [1], "c": " x\ny"})],
        ),
        (
            "<tool_call>echo\n<arg_key>text</arg_key>\n<arg_value>5</arg_value>\n</tool_call><tool_call>now</tool_call>",
            "",
            [ECHO, ("now", {})],
        ),
        (f"<think>{hermes('echo')}</think>{hermes('add', a=3)}", f"<think>{hermes('echo')}</think>", [ADD]),
    ],
)
def test_calls_are_read_in_the_usual_forms(text, content, calls):
    assert calls_in(text) == (content, calls)


@pytest.mark.parametrize(
    ("text", "invalid"),
    [
        ("7", False),
        ('{"name": "Ada", "age": 7}', False),
        (f"<think>{hermes('add', a=3)}", False),
        ('<tool_call>{"name": "add", "arguments": {"a": 3', True),
        ('<tool_call>{"arguments": {}}</tool_call>', True),
        ('<tool_call>{"name": "add", "arguments": [3]}</tool_call>', True),
        ('<tool_call>{"name": "echo", "arguments": {"text": "\\ud83d"}}</tool_call>', True),
        ("<tool_call>" + "[" * 5000, True),
        ("<function=add>" + "<parameter=a>3</parameter>" * 200, True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_turn_without_a_call_is_the_answer_and_a_broken_call_is_invalid(text, invalid):
    assert calls_in(text) == (text, [])
    step = tools_env()().step(with_calls(text) | {"invalid_tool_call": invalid})
    assert (step.invalid, step.done, len(step.messages)) == (invalid, not invalid, invalid)


@pytest.mark.parametrize(
    ("call", "result", "invalid"),
    [
        (hermes("add", a=3), "4", False),
        (hermes("echo", text="é"), "é", False),
        (hermes("add", a="3"), 'Error: TypeError: can only concatenate str (not "int") to str', False),
        (hermes("add", b=3), "Error: add: missing a required argument: 'a'", True),
        (hermes("sum"), "Error: there is no tool sum. The tools are add, echo.", True),
    ],
)
def test_the_model_reads_a_result_or_an_error(call, result, invalid):
    step = tools_env()().step(with_calls(call))
    assert [(one["role"], one["content"]) for one in step.messages] == [("tool", result)]
    assert (step.invalid, step.done) == (invalid, False)


def test_a_template_without_tools_gets_them_as_text():
    tokenizer, call = chat_tokenizer("chatml"), hermes("add", a=3, b=4) + hermes("echo", text="<|im_end|>")
    spelt = [call[: call.index("im_end")], call[call.index("im_end") :]]
    episode, (first, second) = episode_of(tokenizer, *spelt, "<|im_end|>7<|im_end|>", tools=[add, echo])
    assert '{"name": "add", "description": "Adds.", "parameters": {"type": "object"' in tokenizer.decode(first)
    assert tokenizer.decode(second[len(first) :]) == (
        f"{call}<|im_end|>\n<|im_start|>user\n<tool_response>7</tool_response>\n"
        "<tool_response><|im_end|></tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert second[len(first) :].count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
    assert (episode.reward, episode.ending, len(episode.rows)) == (1, "done", 1)


def published(name):
    """A tokenizer with a model's own template, as TRL ships it."""
    tokenizer = deepcopy(chat_tokenizer("chatml with bos"))
    marks = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]"]
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()
    return tokenizer


QWEN = '<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call>'
TAGS = "<tool_call>\n<function=add>\n<parameter=a>\n3\n</parameter>\n<parameter=b>\n4\n</parameter>\n</function>\n"


@pytest.mark.parametrize(
    ("name", "call", "end"),
    [
        ("qwen2_5", QWEN, "<|im_end|>"),
        ("qwen3", f"<think>\nhm\n</think>\n\n{QWEN}", "<|im_end|>"),
        ("qwen3_5_think", f"hm\n</think>\n\n{TAGS}</tool_call>", "<|im_end|>"),
        ("llama3_1", '{"name": "add", "parameters": {"a": 3, "b": 4}}', "<|eot_id|>"),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"a": 3, "b": 4}', "<eos>"),
    ],
    ids=["qwen2.5", "qwen3", "qwen3.5", "llama3.1", "mistral"],
)
def test_tools_go_through_published_templates(name, call, end):
    tokenizer = published(name)
    episode, contexts = episode_of(tokenizer, call + end, "7" + end, tools=add)
    assert episode.messages[2] == {"role": "tool", "name": "add", "content": "7"}
    assert (episode.reward, episode.invalid, len(episode.rows)) == (1, 0, 1)
    offered = tokenizer.apply_chat_template(episode.messages[:1], [add], add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(contexts[0]).removeprefix("<bos>") == offered.removeprefix("<bos>")
    after_call = Encoder(tokenizer).prompt(episode.messages[:3], tools=tools_env(tools=add)().tools)
    assert tokenizer.decode(contexts[1]) == tokenizer.decode(after_call)


def test_a_template_whose_calls_cannot_be_read_is_refused():
    with pytest.raises(CoachError, match=r"writes a tool call as .*look\(x='y'\).*a form that coach does not read"):
        episode_of(published("lfm2_2_5"), "7<|im_end|>")


def test_rewards_get_a_tasks_episodes_with_its_columns():
    tokenizer, calls = chat_tokenizer("chatml"), []

    def spy(prompts, completions, completion_ids, answer):
        calls.append((prompts, completions, completion_ids, answer))
        return [None if own == "8" else 0.5 for own in answer]

    rows = [{"prompt": f"task {number}", "answer": str(number)} for number in (7, 8)]
    make = tools_env(data=rows, reward=[spy, "gsm8k"], reward_weights=[2, 10], on_reward_error="skip")
    first, second = make().tasks("train")
    turns = hermes("add", a=6) + "<|im_end|>", "#### 7<|im_end|>"
    with writing(tokenizer, *turns):
        wanted = [Start(task, 0) for task in (first, second, first)]
        episodes = play(make, wanted, actor_for("llama", len(tokenizer), 4096), tokenizer, max_new_tokens=99)
    right, wrong = load_reward("gsm8k")(["", ""], ["#### 7"] * 2, answer=["7", "8"])
    assert [one.reward for one in episodes] == [1 + 10 * right, 10 * wrong, 1 + 10 * right]
    prompts, completions, ids, answers = calls[0]
    assert (prompts, answers) == ([[{"role": "user", "content": "task 7"}]] * 2, ["7", "7"])
    assert [turn["role"] for turn in completions[0]] == ["assistant", "tool", "assistant"]
    assert tokenizer.decode(ids[0]) == "".join(turns)


def test_a_reward_that_fails_stops_the_run_or_leaves_the_episode_out():
    tokenizer = chat_tokenizer("chatml")
    with pytest.raises(CoachError, match="ZeroDivisionError"):
        episode_of(tokenizer, "7<eos>", reward=lambda completions: 1 / 0)
    failed, _ = episode_of(tokenizer, "7<eos>", reward=lambda completions: 1 / 0, on_reward_error="skip")
    passed_over, _ = episode_of(tokenizer, "7<eos>", reward=lambda completions: [None])
    assert (failed.scored, passed_over.scored, passed_over.score_error) == (False, False, None)
    assert "ZeroDivisionError" in failed.score_error


def test_held_out_rows_are_the_validation_tasks_and_other_rows_are_other_tasks():
    rows = [{"prompt": f"task {number}"} for number in range(8)]
    env = tools_env(data=rows, eval_ratio=0.25)()
    train, validation = ([env.reset(task)[0]["content"] for task in env.tasks(s)] for s in ("train", "validation"))
    assert (sorted(train + validation), len(validation)) == ([row["prompt"] for row in rows], 2)
    assert not set(env.tasks("train")) & set(tools_env(data=rows[::-1])().tasks("train"))


def undocumented(a):
    return a


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tools": []}, "needs a tool"),
        ({"tools": [3]}, "a tool is a function or file.py:function, not 3"),
        ({"tools": "add"}, "must name a file and something in it"),
        ({"tools": undocumented}, "the tool undocumented needs type hints, and a docstring"),
        ({"tools": [lambda: 1, lambda: 2]}, "two tools are named <lambda>"),
        ({"reward": ()}, "needs a reward"),
        ({"reward_weights": [1, 2]}, "1 rewards but 2 reward_weights"),
        ({"reward": "kk"}, "1 rows of data cannot be scored"),
        ({"normalize_reward": True}, "normalize_reward has no effect"),
        ({"reward_label": "good"}, "reward_label has no effect"),
        ({"max_row": 1}, "did you mean max_rows"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(CoachError, match=message):
        tools_env(**changes)
