"""What is read from a row before any tokenizer sees it: marks, the parts of a prompt, blocks, and what is left."""

import csv
import json
import pickle
import re
from pathlib import Path

import datasets
import pandas
import pytest

from coach import CoachError
from coach.data import DataConfig
from coach.data.cells import Dropped, Record
from coach.data.inputs import inputs_of
from coach.data.layouts import RowParser
from coach.data.messages import Example, Span, to_messages
from tests.data.helpers import chat, chat_tokenizer, groups, jsonl, shown, texts

ASKED = chat("a")
TIDE = {"name": "tide", "description": "Time of high tide.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TIDE}]


def cases(name):
    lines = (Path(__file__).parent / "cases" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read(row, **settings):
    return RowParser(DataConfig(**settings)).read(row)


def said(text="", **more):
    return {"role": "assistant", "content": text, **more}


def call(port, **more):
    return {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}, **more}


def text(value, **more):
    return {"type": "text", "text": value, **more}


def detail(begin, end, train):
    return {"begin_offset": begin, "end_offset": end, "train": train}


def reply_of(turn):
    return read([*ASKED, turn]).example.completions[0][0]


def test_every_peers_mark_makes_the_wrong_answer_context():
    *turns, blocks = (read(row) for row in cases("turn-flags"))
    assert [(one.example.prompt[1], one.unread) for one in turns] == [(said("Five.", weight=0), ("mark",))] * 8
    assert blocks.example.completions == [[said("Five. No, four.", spans=[Span(0, 5, 0.0)])]]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (said("b", training="False"), said("b", weight=0)),
        (said("b", masked=True), said("b", weight=0)),
        (said("b", masked=False, loss_mask=1, weight=1.0), said("b")),
        (said("b", loss_scale=0.5, weight=0.5), said("b", weight=0.5)),
        (said("b", loss=2.3), said("b")),
        (said([text("b", train=True)], train=False), said("b", weight=0)),
        (said([text("b", weight=0), text("c", train=False)]), said("bc", weight=0)),
        (said([text("b", weight=2), text("c")], loss_weight=0.5), said("bc", weight=0.5, spans=[Span(0, 1, 1.0)])),
        (
            said("abcdef", train_detail=[detail(3, 4, True), detail(0, 0, True), detail(1, 1, False)]),
            said("abcdef", spans=[Span(1, 2, 0.0), Span(2, 3, 0.0), Span(5, 6, 0.0)]),
        ),
        (
            said([{"type": "reasoning", "value": "hm", "train": False}, text("b")]),
            said("b", reasoning_content="hm", reasoning_spans=[Span(0, 2, 0.0)]),
        ),
        (
            said("b", reasoning_content=[text("no", train=False), text("yes")]),
            said("b", reasoning_content="noyes", reasoning_spans=[Span(0, 2, 0.0)]),
        ),
    ],
)
def test_marks_become_weights_and_survive_a_second_reading(turn, expected):
    assert reply_of(turn) == expected
    assert to_messages([expected], "") == [expected]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (said("b", weight=-1), "has the weight -1"),
        (said("b", loss_scale="last"), "has the loss_scale 'last'"),
        (said("b", train_detail=[detail(5, 6, False)]), "begins at 5, past its 1 characters"),
        (said("abc", train_detail=[detail(0, 1, False), detail(1, 2, True)]), "begins at 1, inside another"),
        (said("b", train_detail=[{"train": False}]), "needs a begin_offset"),
        (said("b", tool_calls=[call("Hull", train=False)]), "marks a tool call otherwise"),
        (said(tool_calls=[{"name": "tide", "args": [1]}]), "the arguments in message 2 of messages must be a JSON obj"),
        (said([{"type": "document"}]), "a part of the type 'document'"),
        (said([{"type": "tool_result", "content": [{"type": "image"}]}]), "type 'image', which is not text"),
    ],
)
def test_a_turn_that_cannot_be_trained_as_it_asks_is_refused(turn, message):
    with pytest.raises(CoachError, match=message):
        reply_of(turn)


@pytest.mark.parametrize(
    ("more", "rejected", "unread"),
    [
        *(({"label": no}, True, ()) for no in (False, 0, 0.0, "0", "FALSE", " False")),
        *(({"Label": yes}, False, ()) for yes in (True, 1, "true", None, "")),
        *(({mark: False}, True, ()) for mark in ("kto_tag", "train", "loss_mask", "weight")),
        *(({"label": other}, False, ("label",)) for other in (3, "spam", [0, 1])),
        ({"weight": 0.5}, False, ("weight",)),
    ],
)
def test_a_row_that_is_marked_as_not_to_be_imitated(more, rejected, unread):
    for row in ({"prompt": "a", "completion": "b"}, {"messages": chat("a", "b")}):
        reading = read(row | more)
        assert (reading.rejected, reading.unread) == (rejected, unread)


def test_a_label_that_is_a_class_rejects_nothing():
    assert [read(row).rejected for row in cases("kto-label")] == [True, False]
    for row in ({"text": "a"}, {"instruction": "a", "output": "b"}, {"chosen": "a", "rejected": "b"}):
        assert (read(row | {"label": 0}).rejected, read(row | {"label": 0}).unread) == (False, ("label",))
    assert read({"instruction": "a", "output": "b", "ok": False}, columns={"label": "ok"}).rejected


@pytest.mark.parametrize("case", cases("unread-columns"), ids=lambda case: case["name"])
def test_the_text_that_was_lost_is_in_the_example(case):
    reading = read(case["row"])
    assert case["must_have"] in repr(reading.example)
    assert reading.unread == ()


SYSTEM = [{"role": "system", "content": "s"}]


@pytest.mark.parametrize(
    ("row", "prompt", "unread"),
    [
        ({"question": "q", "input": "x"}, chat("q\n\nx"), ()),
        ({"prompt": "q", "input": "x"}, "q\n\nx", ()),
        ({"prompt": "q", "Context": "x"}, "x\n\nq", ()),
        ({"prompt": "x, so q", "context": "x"}, "x, so q", ()),
        ({"question": "q", "contexts": ["x", "y"]}, chat("x\n\ny\n\nq"), ()),
        ({"question": "q", "context": {"title": "x"}}, chat("q"), ("context",)),
        ({"instruction": "do", "question": "q"}, chat("do\n\nq"), ()),
        ({"query": "q", "chat_history": [["a", "b"]]}, chat("a", "b", "q"), ()),
        ({"input": "q", "instructions": "s"}, SYSTEM + chat("q"), ()),
        ({"prompt": "q", "system_prompt": "s"}, SYSTEM + chat("q"), ()),
        ({"prompt": "q", "System Prompt": "s"}, SYSTEM + chat("q"), ()),
        ({"prompt": "q", "systemPrompt": "s"}, SYSTEM + chat("q"), ()),
        ({"prompt": "<s> q", "system_prompt": "s"}, "<s> q", ()),
        ({"messages": chat("q"), "system": [text("s")]}, SYSTEM + chat("q"), ()),
        ({"messages": SYSTEM + chat("q"), "system": "s"}, SYSTEM + chat("q"), ()),
        ({"messages": SYSTEM + chat("q"), "system": "other"}, SYSTEM + chat("q"), ("system",)),
        ({"prompt": "q", "functions": ["sort"]}, "q", ("functions",)),
        ({"prompt": "q", "chat_template_kwargs": {"x": 1}}, "q", ("chat_template_kwargs",)),
    ],
)
def test_the_parts_of_a_prompt(row, prompt, unread):
    reading = read(row | {"response": "r"})
    assert (reading.example.prompt, reading.unread) == (prompt, unread)


def test_rewards_still_get_the_columns_that_went_into_the_prompt():
    row = {"question": "q", "Context": "x", "input": "y", "system_prompt": "s", "Label": 1}
    assert read(row).columns == {"Context": "x", "input": "y", "system_prompt": "s", "Label": 1}


def test_all_that_is_not_read_is_named():
    turns = [
        {"role": "user", "content": [text("a", cache_control={"type": "ephemeral"})], "train": True, "lang": "en"},
        said("", tool_calls=[call("Hull", index=0)], loss=2.3, refusal=None, annotations=[]),
    ]
    assert read({"messages": turns, "Topic": "tides", "note": "", "answer": "c"}).unread == (
        *("Topic", "answer", "messages.content.cache_control", "messages.lang", "messages.loss"),
        *("messages.tool_calls.index", "messages.train"),
    )
    assert read({"prompt": ASKED, "completion": [said("b", score=1)]}).unread == ("completion.score",)
    assert read({"question": "a", "answer": "no", "gold": "b"}, columns={"answer": "gold"}).unread == ("answer",)


ANTHROPIC = {
    "system": [text("s")],
    "tools": [{"name": "tide", "description": "Time of high tide.", "input_schema": {"type": "object"}}],
    "messages": [
        {"role": "user", "content": [text("a")]},
        said(
            [
                {"type": "thinking", "thinking": "hm"},
                {"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Hull"}},
                {"type": "tool_use", "id": "2", "name": "tide", "input": {"port": "Ayr"}},
            ]
        ),
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": "6"},
                {"type": "tool_result", "tool_use_id": "2", "content": [text("7")], "is_error": False},
            ],
        },
        said("b"),
    ],
}
RESPONSES = {
    "instructions": "s",
    "tools": [{"type": "function", **TIDE}],
    "messages": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "1", "name": "tide", "arguments": '{"port": "Hull"}'},
        {"type": "function_call", "call_id": "2", "name": "tide", "arguments": '{"port": "Ayr"}'},
        {"type": "function_call_output", "call_id": "1", "output": "6"},
        {"type": "function_call_output", "call_id": "2", "output": "7"},
        said([{"type": "output_text", "text": "b"}]),
    ],
}
WRITTEN_CALLS = [json.dumps(call(port, id=number)) for port, number in (("Hull", "1"), ("Ayr", "2"))]
RESULTS = [{"role": "tool", "content": result, "tool_call_id": number} for result, number in ("61", "72")]
LLAMA_FACTORY = {
    "tools": json.dumps(TOOLS),
    "messages": [
        {"role": "system", "content": [{"type": "text", "value": "s"}]},
        {"role": "user", "content": [{"type": "text", "value": "a"}]},
        said([{"type": "reasoning", "value": "hm"}, *({"type": "tool_call", "value": one} for one in WRITTEN_CALLS)]),
        *RESULTS,
        said([{"type": "text", "value": "b"}], loss_weight=1.0),
    ],
}
SWIFT = {
    "tools": json.dumps(TOOLS),
    "messages": [
        *SYSTEM,
        *ASKED,
        said(reasoning_content="hm"),
        *({"role": "tool_call", "content": one} for one in WRITTEN_CALLS),
        *(result | {"role": "tool_response"} for result in RESULTS),
        said("b"),
    ],
}


@pytest.mark.parametrize("row", [ANTHROPIC, RESPONSES, LLAMA_FACTORY, SWIFT])
def test_blocks_are_text_thought_call_and_result(row):
    calls = said(reasoning_content="hm", tool_calls=[call("Hull", id="1"), call("Ayr", id="2")])
    assert read(row).example == Example([*SYSTEM, *ASKED, calls, *RESULTS], [[said("b")]], whole=True, tools=TOOLS)
    assert read(row).unread == ()


def test_text_beside_a_result_is_the_users_next_turn():
    turn = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "6"}, text("a")]}
    assert to_messages([turn], "") == [RESULTS[0], *ASKED]


B, C = [said("b")], [said("c")]
LOOP = [said(tool_calls=[call("Hull")]), RESULTS[0], *B]


@pytest.mark.parametrize(
    ("row", "prompt", "sides"),
    [
        ({"input": {"messages": ASKED}, "preferred_output": B, "non_preferred_output": C}, ASKED, [B, C]),
        ({"chosen_messages": ASKED + B, "rejected_messages": ASKED + C}, ASKED, [B, C]),
        ({"messages": ASKED + B, "rejected_response": "c"}, ASKED, [B, "c"]),
        ({"messages": ASKED + B, "rejected_messages": ASKED + C}, ASKED, [B, C]),
        ({"context": ASKED, "chosen": B, "rejected": C}, ASKED, [B, C]),
        ({"system": "s", "input": "a", "chosen": "b", "rejected": "c"}, SYSTEM + ASKED, ["b", "c"]),
        ({"input": "a", "chosen": "a b", "rejected": "a c"}, "a", [" b", " c"]),
        ({"messages": ASKED + B, "chosen": "b", "rejected": "c"}, ASKED, ["b", "c"]),
        ({"messages": chat("a", "other"), "chosen": B, "rejected": C}, ASKED, [B, C]),
        ({"messages": ASKED + LOOP, "chosen": LOOP, "rejected": C}, ASKED, [LOOP, C]),
        ({"messages": SYSTEM + ASKED + B, "chosen": ASKED + B, "rejected": ASKED + C}, SYSTEM + ASKED, [B, C]),
        ({"prompt": ASKED + B, "chosen": B, "rejected": C}, ASKED, [B, C]),
        ({"messages": ASKED + B, "chosen": chat("x", "y"), "rejected": chat("z", "y")}, ASKED + B, None),
    ],
)
def test_a_pairs_prompt_ends_before_its_replies(row, prompt, sides):
    reading = read(row)
    assert (reading.example.prompt, reading.example.prefill, reading.unread) == (prompt, False, ())
    assert reading.example.completions == (sides or [row["chosen"], row["rejected"]])


def test_a_question_that_whole_sides_do_not_hold_is_named():
    sides = {"chosen": ASKED + B, "rejected": ASKED + C}
    for more, unread in (({"question": "a "}, ()), ({"question": "a", "context": "x"}, ("question", "context"))):
        reading = read(sides | more | {"system": "s"})
        assert (reading.example, reading.unread) == (Example(SYSTEM + ASKED, [B, C]), unread)


def test_an_empty_cell_gives_way_to_no_column_that_means_something_else():
    assert read({"prompt": "a", "completion": "", "answer": "18"}).example.completions == [""]
    assert read({"body": "", "prompt": "a"}, columns={"question": "body"}).example.prompt == chat("")


def test_openais_pair_has_its_tools():
    (row,) = cases("openai-preference")
    reading = read(row | {"input": row["input"] | {"tools": TOOLS, "parallel_tool_calls": True}})
    assert reading.example == Example(
        chat("My tent is torn."), [[said("We will replace it.")], [said("Too bad.")]], tools=TOOLS
    )
    assert reading.unread == ("input.parallel_tool_calls",)


@pytest.mark.parametrize(
    ("more", "prefill"),
    [
        ({}, True),
        ({"completion": " is"}, True),
        ({"chosen": B, "rejected": C}, True),
        ({"completion": chat("x", "y")}, False),
    ],
)
def test_a_prompt_that_ends_in_the_start_of_the_reply(more, prefill):
    example = read({"prompt": chat("a", "It")} | more).example
    assert (example.prompt, example.prefill) == (chat("a", "It"), prefill)


def test_a_rows_own_template_variables_and_its_developer_turn():
    turns = [{"role": "developer", "content": "s"}, *ASKED]
    for more in ({"chat_template_kwargs": '{"enable_thinking": false, "x": null}'}, {"enable_thinking": "False"}):
        reading = read({"prompt": turns} | more)
        assert (reading.example, reading.unread) == (Example(turns, template_kwargs={"enable_thinking": False}), ())


def test_axolotls_segments():
    segments = [{"label": label, "text": piece} for label, piece in zip((False, True) * 2, "abcd", strict=True)]
    assert read({"segments": segments}).example == Example("a", ["bcd"], spans=[[Span(1, 2, 0.0)]])


def test_json_that_is_not_only_messages_stays_text():
    written = json.dumps(ASKED + B)
    assert read({"instruction": "a", "output": written}).example.completions == [written]
    for prompt in (f"{written} Is this safe?", f'{{"log": {written}}}'):
        assert read({"prompt": prompt}).example.prompt == prompt


FILES = {
    **{name: cases(name) for name in ("kto-label", "turn-flags", "openai-preference", "content-blocks")},
    "unread-columns": [case["row"] for case in cases("unread-columns")],
    "mixed": [*cases("kto-label"), cases("unread-columns")[2]["row"], *cases("openai-preference")],
    "blocks": [ANTHROPIC, RESPONSES],
    "prompts": [
        {"prompt": chat("a", "It"), "completion": B, "chat_template_kwargs": {"x": 1}},
        {"prompt": ASKED, "completion": C, "chat_template_kwargs": {"y": False}},
    ],
    "pairs": [{"prompt": "a", "chosen": ASKED + B, "rejected": ASKED + C}],
}


def saved(rows, folder):
    """The rows in each form that people keep them in."""
    names = [*dict.fromkeys(name for row in rows for name in row)]
    (folder / "a.json").write_text(json.dumps(rows, indent=2))
    for name, delimiter in (("a.csv", ","), ("a.tsv", "\t")):
        with (folder / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, names, delimiter=delimiter)
            writer.writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    pandas.DataFrame(rows).to_csv(folder / "pandas.csv", index=False)
    dataset = datasets.Dataset.from_list([dict.fromkeys(names) | row for row in rows], on_mixed_types="use_json")
    dataset.to_parquet(folder / "a.parquet")
    return [*folder.iterdir(), jsonl(folder / "a.jsonl", rows), dataset]


@pytest.mark.parametrize("name", FILES)
def test_the_layouts_read_the_same_however_they_are_saved(tmp_path, name):
    layouts = RowParser(DataConfig())
    expected = [(one.layout, one.example, one.unread, one.rejected) for one in map(layouts.read, FILES[name])]
    for data in saved(FILES[name], tmp_path):
        records = inputs_of(data, "data")[0].records(DataConfig(), layouts.is_column)
        found = (layouts.read(record.value) for record in records)
        assert [(one.layout, one.example, one.unread, one.rejected) for one in found] == expected, data


def test_what_the_marks_exclude_is_not_trained_on(plain):
    *turns, blocks = texts(cases("turn-flags"), plain)
    assert set(turns) == {
        "User: What are two and two?\n\nAssistant: Five.<eos>\n\nUser: Try again.\n\nAssistant:« Four.<eos>»"
    }
    assert blocks.endswith("Five.« No, four.<eos>»")
    kept = groups(cases("kto-label"), plain)
    assert [shown(plain, group) for group in kept] == ["Two and two make« four.<eos>»"]
    assert kept.report.dropped == {"marked as not to be trained on": 1}


def test_a_long_pair_keeps_its_bos_and_both_sides():
    row = {"prompt": "the film was good and " * 9 + "the story was", "chosen": " good", "rejected": " bad"}
    tokenizer = chat_tokenizer("llama3")
    (pair,) = groups([row], tokenizer, pairs=True, max_length=12)
    assert len(pair.prefix) + max(len(side.ids) for side in pair.continuations) == 12
    assert re.fullmatch(r"<bos>.*the story was« good<eos>»\|« bad<eos>»", shown(tokenizer, pair))


def test_records_reach_another_process_as_they_are(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "completion": 1.50}')
    (record,) = inputs_of(tmp_path / "a.jsonl", "data")[0].records(DataConfig(), bool)
    row, blank = pickle.loads(pickle.dumps([record, Record("here", Dropped("blank"))]))
    assert (str(row.value["completion"]), type(blank.value), str(blank.value)) == ("1.50", Dropped, "blank")


@pytest.mark.parametrize("mask", [[0, 0, 0, 1], [1, 0, 1, 1], [False, True], "[0, 1]"])
def test_a_column_may_mark_each_message_or_each_reply(mask):
    reading = read({"messages": chat("a", "b", "c", "d"), "loss_mask": mask})
    assert (reading.example.prompt[1], reading.example.completions) == (said("b", weight=0), [[said("d")]])
    assert not reading.unread
    assert read({"messages": chat("a", "b"), "loss_mask": [0, 0, 1]}).unread == ("loss_mask",)


@pytest.mark.parametrize("value", [[{"title": "T", "text": "x"}, {"title": "U", "text": "y"}], [], True, False])
def test_what_a_tool_returned_is_written_whole(value):
    assert to_messages([{"role": "tool", "content": value}], "turns")[0]["content"] == json.dumps(value)
