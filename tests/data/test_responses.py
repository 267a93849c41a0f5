"""Calls as models write them, which is not always as their templates do. test_templates.py reads those back."""

import json
from copy import deepcopy

import pytest

from coach.data import DataConfig, Encoder
from tests.data.helpers import chat_tokenizer
from tests.data.published import TOOLS, published

# Mistral's older form: a list of objects, each with an id.
LISTED = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS] ["
    '{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ \', \' if not loop.last }}'
    "{% endfor %}]{% endif %}<eos>{% endfor %}"
)
HULL, NOW = ("tide", {"port": "Hull"}), ("now", {})


def hermes(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def parsed(name, text, context=""):
    tokenizer = chat_tokenizer("chatml") if name == "listed" else published(name) if isinstance(name, str) else name
    encoder = Encoder(tokenizer, DataConfig(chat_template=LISTED if name == "listed" else None))
    message = encoder.parser.parse(text, context, TOOLS)
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
    return message["content"], "invalid" if message.get("invalid_tool_call") else calls


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("smollm2", f"So:\n{hermes(*HULL)} and then {hermes(*NOW)} done", "So:", [HULL, NOW]),
        ("qwen2_5", '<tool_call>{"arguments": "{\\"port\\": \\"Hull\\"}", "name": "tide"}', "", [HULL]),
        ("qwen2_5", hermes("tide", {"port": "</tool_call>"}), "", [("tide", {"port": "</tool_call>"})]),
        ("qwen3", f"<think>{hermes(*NOW)}</think>{hermes(*HULL)}", f"<think>{hermes(*NOW)}</think>", [HULL]),
        ("llama3_1", '{"name": "tide", "parameters": {"port": "Hull"}}; {"name": "now"}', "", [HULL, NOW]),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', "", [NOW]),
        ("listed", '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Hull"}},{"name": "now"}]', "", [HULL, NOW]),
        ("mistral_medium_3_5", "[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", "", [NOW, NOW]),
        ("gptoss", "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}", "", [NOW]),
        (
            "qwen3_coder",
            "<tool_call><function=tide><parameter=a>True</parameter><parameter=days>['x']</parameter>"
            "<parameter=port>\n 5\ny\n</parameter></function></tool_call>",
            "",
            [("tide", {"a": True, "days": ["x"], "port": " 5\ny"})],
        ),
        (
            "glm4_7",
            "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>5</arg_value>\n</tool_call><tool_call>now</tool_call>",
            "",
            [("tide", {"port": "5"}), NOW],
        ),
        ("lfm2_2_5", '<|tool_call_start|>[tide(port="Hull"),now()]<|tool_call_end|>', "", [HULL, NOW]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_calls_are_read_in_the_templates_form(name, text, content, calls):
    assert parsed(name, text) == (content, calls)


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("llama3_1", '{"name": "Ada", "age": 7}', []),
        ("llama3_1", hermes(*HULL), []),
        ("qwen3", f"<think>{hermes(*HULL)}", []),
        ("qwen3", '<tool_call>{"arguments": {}}</tool_call>', "invalid"),
        ("qwen3", '<tool_call>{"name": "tide", "arguments": [3]}</tool_call>', "invalid"),
        ("qwen3", "<tool_call>{'name': 'now'}</tool_call>", "invalid"),
        ("qwen3", hermes(*HULL) + "<tool_call>now()</tool_call>", "invalid"),
        ("qwen3", '<tool_call>{"name": "tide", "arguments": {"port": "\\ud83d"}}</tool_call>', "invalid"),
        ("qwen3", '<tool_call>{"a": ' + "[" * 5000, "invalid"),
        ("qwen3_coder", hermes(*HULL), "invalid"),
        ("qwen3_coder", "<tool_call><function=tide>" + "<parameter=a>3</parameter>" * 200, "invalid"),
        ("qwen3_coder", "<tool_call><function=tide><parameter=a>" + " " * 200_000, "invalid"),
        ("gemma4", "<|tool_call>call:tide{a:" + "[" * 5000 + "]" * 5000 + "}", "invalid"),
        ("lfm2_2_5", "<|tool_call_start|>[tide(" + "a='," * 20_000, "invalid"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_turn_without_a_whole_call_keeps_its_text(name, text, calls):
    assert parsed(name, text) == (text, calls)


def test_a_call_in_a_thought_that_the_prompt_opened_is_not_made():
    assert parsed("qwen3_thinking_2507", hermes(*HULL), "assistant\n<think>\n") == (hermes(*HULL), [])


def test_the_tokenizers_own_response_template_comes_first():
    tokenizer = deepcopy(published("qwen2_5"))
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>", "content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    context = "<|im_start|>assistant\n"
    assert parsed(tokenizer, 'So: <call>{"name": "now", "arguments": {}}</call>', context) == ("So:", [NOW])
    assert parsed(tokenizer, '<call>{"name"</call>', context)[1] == "invalid"
    assert parsed(tokenizer, "7", context) == ("7", [])
