import json
from copy import deepcopy

import pytest

from coach import CoachError
from coach.data import Encoder
from coach.environments import EpisodeConfig, EpisodeRunner, Start, load_environment
from coach.rewards import load_reward
from tests.data.helpers import chat_tokenizer
from tests.data.published import published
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


def with_calls(text):
    tokenizer = chat_tokenizer("chatml")
    return Encoder(tokenizer).message([], tokenizer.encode(text), tools=tools_env()().tools)


@pytest.mark.parametrize(("text", "invalid"), [("7", False), ('<tool_call>{"name": "add", "arguments": {"a": 3', True)])
def test_a_turn_without_a_call_is_the_answer_and_a_broken_call_is_invalid(text, invalid):
    step = tools_env()().step(with_calls(text))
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


QWEN = '<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call>'
TAGS = "<tool_call>\n<function=add>\n<parameter=a>\n3\n</parameter>\n<parameter=b>\n4\n</parameter>\n</function>\n"


DEEPSEEK = (
    "<|tool calls begin|><|tool call begin|>add<|tool sep|>ARGS<|tool call end|><|tool calls end|><|end of sentence|>"
)
DEEPSEEK = DEEPSEEK.translate(str.maketrans("| ", "\uff5c\u2581")).replace("ARGS", '{"a": 3, "b": 4}')
GLM = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>3</arg_value>\n<arg_key>b</arg_key>\n<arg_value>4</arg_value>\n"
HARMONY = (
    "<|channel|>analysis<|message|>hm<|end|><|start|>assistant to=functions.add<|channel|>commentary json<|message|>"
)


@pytest.mark.parametrize(
    ("name", "call", "answer"),
    [
        ("qwen2_5", f"{QWEN}<|im_end|>", "7<|im_end|>"),
        ("qwen3", f"<think>\nhm\n</think>\n\n{QWEN}<|im_end|>", "7<|im_end|>"),
        ("qwen3_5_think", f"hm\n</think>\n\n{TAGS}</tool_call><|im_end|>", "7<|im_end|>"),
        ("llama3_1", '{"name": "add", "parameters": {"a": 3, "b": 4}}<|eot_id|>', "7<|eot_id|>"),
        ("mistral_medium_3_5", '[THINK]hm[/THINK][TOOL_CALLS]add[ARGS]{"a": 3, "b": 4}<eos>', "7<eos>"),
        ("gptoss", HARMONY + '{"a": 3, "b": 4}<|call|>', "<|channel|>final<|message|>7<|return|>"),
        ("glm4moe", f"\n<think>hm</think>\n{GLM}</tool_call><|observation|>", "7<|user|>"),
        ("gemma4", "<|tool_call>call:add{a:3,b:4}<tool_call|><|tool_response>", "7<turn|>"),
        ("lfm2_2_5", "<|tool_call_start|>[add(a=3, b=4)]<|tool_call_end|><|im_end|>", "7<|im_end|>"),
        ("deepseekv3_v5", DEEPSEEK, "7<eos>"),
    ],
    ids=lambda value: value if value.replace("_", "").isalnum() else "",
)
def test_tools_go_through_published_templates(name, call, answer):
    tokenizer = published(name)
    episode, contexts = episode_of(tokenizer, call, answer, tools=add)
    assert episode.messages[2] == {"role": "tool", "name": "add", "content": "7"}
    assert (episode.reward, episode.invalid, len(episode.rows)) == (1, 0, 1)
    offered = tokenizer.apply_chat_template(episode.messages[:1], [add], add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(contexts[0]) == offered or "Adds." not in offered
    after_call = Encoder(tokenizer).prompt(episode.messages[:3], tools=tools_env(tools=add)().tools)
    assert tokenizer.decode(contexts[1]) == tokenizer.decode(after_call)


def test_parallel_calls_get_a_turn_each_where_the_template_takes_one():
    tokenizer, call = published("llama3_1"), '{"name": "add", "parameters": {"a": %d}}'
    episode, contexts = episode_of(tokenizer, f"{call % 1}; {call % 2}<|eot_id|>", "7<|eot_id|>", tools=add)
    assert [message["content"] for message in episode.messages[2:]] == ["2", "3", "7"]
    assert [f"{call % number}<|eot_id|>" in tokenizer.decode(contexts[1]) for number in (1, 2)] == [True, True]


def test_a_template_whose_calls_cannot_be_read_is_refused():
    tokenizer = deepcopy(chat_tokenizer("chatml"))
    calls = "{% for c in m.tool_calls %}{{ c.function.arguments.values() | join }}!{% endfor %}{{ m.content }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", calls)
    with pytest.raises(CoachError, match=r"writes a tool call as 'y!', a form that coach does not read"):
        episode_of(tokenizer, "7<|im_end|>")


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


def test_a_rows_own_template_variables_hold_for_its_episodes():
    tokenizer, asked = published("qwen3_5_think"), [{"role": "user", "content": "3 and 4?"}]
    make = tools_env(
        tokenizer, data=[{"prompt": asked, "chat_template_kwargs": {"enable_thinking": on}} for on in (True, False)]
    )
    wanted = [Start(task, 0) for task in make().tasks("train")]
    with writing(tokenizer, "7<|im_end|>") as contexts:
        play(make, wanted, actor_for("llama", len(tokenizer), 4096), tokenizer)
    assert [tokenizer.decode(ids).rpartition("assistant\n")[2] for ids in contexts] == [
        "<think>\n",
        "<think>\n\n</think>\n\n",
    ]


def test_the_rewards_get_the_runs_token_budget():
    make, tokenizer = tools_env(), chat_tokenizer("chatml")
    with EpisodeRunner(
        actor_for("llama", len(tokenizer), 64), make, tokenizer=tokenizer, config=EpisodeConfig()
    ) as runner:
        runner.limit_tokens(512, 32)
    assert make().rewards.micro_batch_tokens == 32
