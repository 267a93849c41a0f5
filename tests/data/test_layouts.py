"""Each layout, as the text that is trained on and the prompt that it gives."""

import json
from pathlib import Path

import pytest

from coach import CoachError
from coach.config.data import SupervisedDataConfig
from coach.data import load_groups
from tests.data.helpers import chat, chat_tokenizer, groups, prompts, texts

SHARED = Path(__file__).parents[3] / "shared" / "data"
EXCHANGE = "User: a\n\nAssistant:« b<eos>»"
PAIR = "User: a\n\nAssistant:« b<eos>»|« c<eos>»"


def sharegpt(*turns):
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(turns)]


@pytest.mark.parametrize(
    ("row", "layout", "expected"),
    [
        ({"messages": chat("a", "b"), "prompt": "a"}, "messages", EXCHANGE),
        ({"messages": json.dumps(chat("a", "b"))}, "messages", EXCHANGE),
        ({"messages": chat([{"type": "text", "text": "a"}], "b", "unanswered")}, "messages", EXCHANGE),
        ({"id": 3, "conversations": sharegpt("a", "b"), "system": "s"}, "ShareGPT", "System: s\n\n" + EXCHANGE),
        ({"instruction": "a", "input": "", "output": "b", "text": "ignored"}, "Alpaca", EXCHANGE),
        ({"instruction": "x", "input": "a", "output": "b"}, "Alpaca", EXCHANGE.replace(": a", ": x\n\na")),
        ({"instruction": "a", "output": "b", "history": [["a", "b"]]}, "Alpaca", f"{EXCHANGE}\n\n{EXCHANGE}"),
        ({"prompt": "a", "completion": " b"}, "prompt and completion", "a« b<eos>»"),
        ({"prompt": "a", "response": " b"}, "prompt and response", "a« b<eos>»"),
        (
            {"prompt": chat("x", "y", "a"), "completion": chat("a", "b")[1:]},
            "prompt and completion",
            "User: x\n\nAssistant: y<eos>\n\n" + EXCHANGE,
        ),
        ({" Question": "a", "ANSWER": "b"}, "question and answer", EXCHANGE),
        ({"question": "a", "answer": 7}, "question and answer", EXCHANGE.replace("b", "7")),
        ({"text": "the film"}, "text", "the« film<eos>»"),
        ({"prompt": "a", "chosen": " b", "rejected": " c"}, "prompt pairs", "a« b<eos>»"),
    ],
)
def test_supervised_layouts(plain, row, layout, expected):
    assert texts([row], plain) == [expected]
    assert groups([row], plain).report.layout == layout


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "chosen": " b", "rejected": " c"}, "a« b<eos>»|« c<eos>»"),
        ({"chosen": "the film was", "rejected": "the film ?"}, "the film« was<eos>»|« ?<eos>»"),
        ({"chosen": "the film", "rejected": "the film was"}, "the film«<eos>»|« was<eos>»"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, PAIR),
        ({"instruction": "a", "chosen": "b", "rejected": "c"}, PAIR),
        ({"chosen": chat("a", "b"), "rejected": chat("a", "c")}, PAIR),
        ({"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c"), "messages": chat("a", "b")}, PAIR),
        ({"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c")}, PAIR),
        ({"prompt": chat("a"), "chosen": chat("a", "b")[1:], "rejected": chat("a", "c")[1:]}, PAIR),
        ({"conversations": sharegpt("a"), "chosen": sharegpt("a", "b")[1], "rejected": sharegpt("a", "c")[1]}, PAIR),
        (
            {
                "id": 0,
                "prompt": sharegpt("a"),
                "chosen": sharegpt("a", "b", "seen", "d")[1:],
                "rejected": sharegpt("a", "c")[1:],
            },
            "User: a\n\nAssistant:« b<eos>»\n\nUser: seen\n\nAssistant:« d<eos>»|« c<eos>»",
        ),
        (
            {"chosen": chat("a", "b", "x", "y"), "rejected": chat("a", "b", "x", "z")},
            "User: a\n\nAssistant: b<eos>\n\nUser: x\n\nAssistant:« y<eos>»|« z<eos>»",
        ),
    ],
)
def test_pair_layouts(plain, row, expected):
    assert texts([row], plain, pairs=True) == [expected]


def test_hh_dialogues_split_at_the_last_shared_reply_and_never_train_on_the_human(plain):
    start = "\n\nHuman: a\n\nAssistant:"
    rows = [
        {"chosen": start + " the film", "rejected": start + " the story"},
        {"chosen": start + " b\n\nHuman: c\n\nAssistant: d", "rejected": start},
    ]
    assert texts(rows, plain, pairs=True) == [
        start + "« the film<eos>»|« the story<eos>»",
        start + "« b»\n\nHuman: c\n\nAssistant:« d<eos>»|«<eos>»",
    ]
    assert prompts(rows, plain)[0].content == start
    assert texts(rows[:1], plain, pairs=True, chat_template="simple") == [
        "User: a\n\nAssistant:« the film<eos>»|« the story<eos>»"
    ]


@pytest.mark.parametrize(
    ("row", "content", "columns"),
    [
        ("a", "a", {}),
        ({"text": "a", "Level": 2}, "a", {"Level": 2}),
        (chat("a", "b", "c"), chat("a", "b", "c"), {}),
        ({"messages": chat("a", "b", "c", "d")}, chat("a", "b", "c"), {}),
        ({"Question": "a", "Answer": ["1", "one"]}, chat("a"), {"answer": ["1", "one"]}),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "a", {"chosen": "b", "rejected": "c"}),
    ],
)
def test_the_prompt_of_each_layout_and_its_other_columns(chatml, row, content, columns):
    (prompt,) = prompts([row], chatml)
    assert (prompt.content, prompt.columns) == (content, columns)
    rendered = content
    if not isinstance(content, str):
        rendered = chatml.apply_chat_template(content, add_generation_prompt=True, tokenize=False)
    assert list(prompt.ids) == chatml(rendered).input_ids


def test_a_rendered_prompt_is_taken_as_it_is_only_in_verls_layout(chatml):
    rendered = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n<think>"
    verl = {"data_source": "kk_logic", "reward_model": {"ground_truth": "b"}}
    closed = chat(rendered + "<|im_end|>")
    taken, typed, other = prompts(
        [{"prompt": chat(rendered)} | verl, {"prompt": chat(rendered)}, {"prompt": closed} | verl], chatml
    )
    assert (list(taken.ids), taken.content, taken.columns) == (chatml(rendered).input_ids, rendered, verl)
    assert [one.ids.count(chatml.convert_tokens_to_ids("<|im_end|>")) for one in (typed, other)] == [1, 1]
    assert (typed.content, other.content) == (chat(rendered), closed)


def test_other_names_are_mapped_and_take_precedence(plain):
    row = {"Problem": "a", "solution": "b", "prompt": "no", "output": "no"}
    mapping = {"question": "problem", "answer": "solution"}
    assert texts([row], plain, columns=mapping) == [EXCHANGE]
    assert prompts([row], plain, columns=mapping)[0].columns == {
        "answer": "b",
        "solution": "b",
        "prompt": "no",
        "output": "no",
    }


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"body": "a"}, {}, "row 2: no layout has the columns body.*--columns"),
        ({"prompt": "a", "target": "b"}, {}, r"row 2: the row has a prompt but nothing to train on.*\(target\)"),
        ({"prompt": None, "completion": "b"}, {}, r"row 2: no layout has the columns prompt \(null\)"),
        ({"prompt": "a", "completion": True}, {}, "row 2: the reply must be text"),
        (
            {"messages": [{"role": "narrator", "content": "a"}]},
            {},
            "row 2: message 1 of messages has the role 'narrator'",
        ),
        ({"messages": [{"role": "user"}]}, {}, "row 2: message 1 of messages has no content"),
        ({"messages": chat([{"type": "image"}], "b")}, {}, "row 2: .* not text"),
        ({"messages": chat(*"ab" * 501)}, {}, "row 2: messages has 1,002 messages, past the limit of 1,000"),
        ({"text": "\ud83d"}, {}, "row 2: the text has half of a surrogate pair"),
        ({"text": "a", "Text": "b"}, {}, "row 2: two columns are named 'text'"),
        (7, {}, "row 2: a row must be an object"),
        ("a", {"pairs": True}, "row 1: a pair needs chosen and rejected"),
        ("a", {"columns": {"problem": "question"}}, "coach has no column 'problem'"),
        ("a", {"columns": {"answer": "soluton"}}, "names 'soluton', but no row has such a column"),
        ("a", {"system_prompt": "s"}, "system_prompt has no effect"),
    ],
)
def test_a_bad_row_or_an_idle_setting_is_named(plain, row, settings, message):
    with pytest.raises(CoachError, match=message):
        groups(["fine", row], plain, **settings)


def test_rows_with_nothing_to_learn_are_counted(plain):
    rows = groups([chat("a", "b"), chat("a"), chat("a", " "), {"prompt": "a", "completion": ""}, {}], plain)
    assert (len(rows), rows.report.dropped) == (1, {"no text to train on": 3, "blank": 1})
    assert rows.report.first_dropped["blank"] == "data, row 5"
    assert groups([chat("a", "b"), {"question": "", "answer": "b"}], plain).report.dropped == {"empty prompt": 1}


ADD = {"name": "add", "parameters": {"type": "object"}}
CALL = '{"name": "add", "arguments": {"x": 1}}'
OPENAI = {
    "tools": [{"type": "function", "function": ADD}],
    "messages": [
        *chat("a"),
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": '{"x": 1}'}}]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "b"},
    ],
}
FUNCTION_CALLS = {
    "tools": json.dumps([ADD]),
    "conversations": [
        {"from": "human", "value": "a"},
        {"from": "function_call", "value": CALL},
        {"from": "observation", "value": "2"},
        {"from": "gpt", "value": "b"},
    ],
}


@pytest.mark.parametrize("row", [OPENAI, FUNCTION_CALLS])
@pytest.mark.parametrize("style", ["chatml", "gemma"])
def test_tools_that_a_template_would_drop_are_written_as_text(row, style):
    (text,) = texts([row], chat_tokenizer(style))
    context, call, result, answer, _ = text.replace("»", "«").split("«")
    stop = "<|im_end|>" if style == "chatml" else "</turn>"
    assert json.dumps(ADD) in context
    assert (call, answer) == (f"<tool_call>{CALL}</tool_call>{stop}", f"b{stop}")
    assert "user\n<tool_response>2</tool_response>" in result


@pytest.mark.parametrize("row", [OPENAI, FUNCTION_CALLS])
def test_a_template_that_knows_tools_writes_them_its_own_way(row):
    call, answer = texts([row], chat_tokenizer("qwen3"))
    assert call.startswith(f"<|im_start|>tools\n{json.dumps(OPENAI['tools'])}")
    assert call.endswith(f"«<think>\n\n</think>\n\n<tool_call>{CALL}</tool_call><|im_end|>»")
    assert "<|im_start|>tool\n2<|im_end|>" in answer


def test_a_call_keeps_its_own_stop_token():
    assert f"«{CALL}<|eom|>»<|head|>tool" in texts([OPENAI], chat_tokenizer("llama3"))[0]


def test_a_call_that_is_written_before_the_content_survives_a_generation_prompt_that_differs(plain):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.tool_calls | map(attribute='function') | map('tojson') | join }}"
        "{{ m.content }}<eos>{% endfor %}{{ 'assistant:!' * add_generation_prompt }}"
    )
    assert texts([OPENAI["messages"][:2]], plain, chat_template=template) == [f"user:a<eos>assistant:!«{CALL}<eos>»"]


MOTIF = {"app": "Films", "instr": ["click Story", "type café"], "steps": ["open it"], "goal": "find the story café"}
MOTIF_PROMPT = (
    "## Application:\nFilms\n\n## Actions (Each line is one action):\n- click Story\n- type café\n\n"
    "## Sub-intentions summarised from these actions:\n- open it\n\n"
)


def test_a_motif_folder_with_a_prompt_file(plain, tmp_path):
    (tmp_path / "1_steps.json").write_text(json.dumps(MOTIF, indent=2))
    (tmp_path / "view.json").write_text('{"nodes": []}')
    (tmp_path / "prompt.md").write_text("Before\n===After\n")
    assert texts(tmp_path, plain, prompt_file=str(tmp_path / "prompt.md")) == [
        f"Before\n{MOTIF_PROMPT}After\n«[SUMMARY] Find the story café<eos>»"
    ]


def test_mind2web(plain):
    row = {"website_en": "w", "domain_en": "d", "subdomain_en": "s", "task_subintention": ["x"], "steps": ["y"]}
    assert texts([row | {"task_description": "go"}], plain) == [
        "## Website:\nw\n\n## Domain:\nd\n\n## Sub-domain:\ns\n\n## Actions (Each line is one action):\n- x\n\n"
        "## Sub-intentions summarised from these actions:\n- y\n\n«[SUMMARY] Go<eos>»"
    ]


@pytest.mark.parametrize("style", [None, "llama3"])
def test_the_action_weight_goes_to_the_words_that_the_actions_contain(style):
    tokenizer, config = chat_tokenizer(style), SupervisedDataConfig(action_weight=2.5)
    (target,) = load_groups([MOTIF], None, tokenizer, config, seed=0, pairs=False)[0][0].continuations
    weighted = list(zip(target.ids, target.weights, strict=True))
    by_weight = {
        one: tokenizer.decode([token for token, weight in weighted if weight == one]) for one in target.weights
    }
    assert by_weight == {1: "[SUMMARY] Find the <eos>", 2.5: " storycafé"}
    with pytest.raises(CoachError, match="action_weight applies to Mind2Web and MoTIF rows"):
        load_groups(["a"], None, tokenizer, config, seed=0, pairs=False)


@pytest.mark.skipif(not SHARED.exists(), reason="the public sample files are absent")
@pytest.mark.parametrize(
    ("name", "load", "layout", "count"),
    [
        ("fastchat_conversations.json", groups, "ShareGPT", 500),
        ("gsm8k_test.jsonl", prompts, "question and answer", 1319),
        ("hh_harmless_test.jsonl.gz", lambda *args: groups(*args, pairs=True), "hh-rlhf dialogues", 2312),
        ("kk/3ppl_test.parquet", prompts, "verl", 100),
    ],
)
def test_public_files_load_whole_with_no_setting(chatml, name, load, layout, count):
    report = load(SHARED / name, chatml).report
    assert (report.layout, report.read, report.kept) == (layout, count, count)
