"""Every chat template that TRL ships, with `apply_chat_template` as the reference."""

import json
import random
from pathlib import Path

import pytest

from coach.data import DataConfig, Encoder
from coach.data.messages import Example
from coach.data.syntax import TemplateProber
from coach.data.templates import ChatTemplate
from tests.data.helpers import chat, chat_tokenizer, groups, prompts, shown, texts
from tests.data.published import (
    ASKED,
    GRID,
    NAMES,
    TOOLS,
    calls,
    published,
    rendered,
    reply,
    result,
    tools_of,
    user,
)

CASES = Path(__file__).with_name("cases")

# What each family's generation config stops at, after a reply and after a call. The first name that matches counts.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    ("gemma4_v2", "gemma4_v6"): ["<turn|>"],
    ("gemma4", "diffusion_gemma"): ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    ("idefics", "smolvlm"): ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava": ["</s>"],
    ("olmo3_instruct_training", "olmo3_instruct_v2_training", "olmo3_instruct_v3_training"): ["<|im_end|>"],
    ("mistral", "olmo"): ["<eos>"],
    "muse": ["<|eot|>"],
    ("phi3", "phi4_mini"): ["<|end|>"],
    "": ["<|im_end|>"],
}


def stops_of(name):
    return next(stops for start, stops in STOPS.items() if name.startswith(start))


def turns_of(tokenizer, rows):
    """Each trained turn's context and text."""
    turns = []
    for group in rows:
        for own in group.continuations:
            ids, weights = group.prefix + own.ids, (0,) * len(group.prefix) + own.weights + (0,)
            edges = [at for at in range(1, len(weights)) if bool(weights[at]) != bool(weights[at - 1])]
            turns += [(ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return [(tokenizer.decode(context), tokenizer.decode(turn)) for context, turn in turns]


def encoded(encoder, messages):
    notes = set()
    rows = encoder.encode_supervised(Example([], [messages], whole=True, tools=tools_of(messages)), notes)
    return turns_of(encoder.tokenizer, rows), " ".join(notes)


def said(message):
    """The texts of a message, but for its reasoning."""
    ports = [call["function"]["arguments"]["port"] for call in message.get("tool_calls", ())]
    return [*filter(None, [message["content"]]), *ports]


def check_turn(tokenizer, messages, at, context, turn, notes, stops):
    message, tools = messages[at], tools_of(messages)
    start = max((before + 1 for before in range(at) if messages[before]["role"] == "assistant"), default=0)
    asked = [text for one in messages[start:at] for text in said(one)] + ["Time of high tide."] * bool(tools)
    assert all(text in context for text in asked)
    assert all(text in turn for text in said(message)) or "leaves out the text" in notes
    assert message.get("reasoning_content", "") in turn or "closes the thought" in notes
    assert turn.endswith(stops[-1 if "tool_calls" in message else 0])
    assert [turn.count(stop) for stop in {*stops, "<eos>"} if stop in turn] in ([1], [len(said(message))])

    prompt = rendered(tokenizer, messages[:at], tools, add_generation_prompt=True) or ""
    whole = rendered(tokenizer, messages[: at + 1], tools) or ""
    writes_calls = "Whitby" in (rendered(tokenizer, GRID["one call"], TOOLS) or "")
    assert ("coach's <tool_call>" in notes) == bool(tools and not writes_calls)
    if not all(text in prompt for text in asked) or (tools and not writes_calls):
        assert notes
        return
    assert context == prompt
    if all(text in whole for text in [*said(message), message.get("reasoning_content", "")]):
        if whole.startswith(prompt):
            assert (whole + stops[-1 if "tool_calls" in message else 0]).startswith(prompt + turn)
        else:  # the finished turn is shown otherwise than it is generated, but from its answer on it is the same
            answer = turn[min(turn.index(text) for text in said(message)) :]
            assert answer in whole + stops[-1 if "tool_calls" in message else 0]


@pytest.mark.parametrize("name", NAMES)
def test_the_grid_is_trained_on_as_the_template_writes_it_and_read_back(name):
    tokenizer, stops = published(name), stops_of(name)
    encoder = Encoder(tokenizer, DataConfig())
    assert encoder.turns.syntax.stops == {*stops, "<eos>"}
    for messages in GRID.values():
        turns, notes = encoded(encoder, messages)
        if "one after the other" in notes:
            assert "Dover" not in (rendered(tokenizer, messages[:2], TOOLS) or "")
            messages = [ASKED, calls("Whitby"), messages[2], calls("Dover"), *messages[3:]]
        own = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        for at, (context, turn) in zip(own, turns, strict=True):
            check_turn(tokenizer, messages, at, context, turn, notes, stops)
            check_parsed(encoder, messages, at, context, turn, notes)
    check_arguments(encoder)


def check_parsed(encoder, messages, at, context, turn, notes):
    message, stop = messages[at], max(filter(turn.endswith, encoder.turns.syntax.stops), key=len)
    parsed = encoder.parser.parse(turn.removesuffix(stop).strip(), context, tools_of(messages))
    assert [one["function"] for one in parsed.get("tool_calls", ())] == [
        one["function"] for one in message.get("tool_calls", ())
    ]
    inline, _, answer = parsed["content"].rpartition("</think>")
    thought = parsed.get("reasoning_content") or inline.replace("<think>", "").strip()
    if "closes the thought" not in notes and "leaves out the text" not in notes:
        # gpt-oss writes the text before a call as its reasoning.
        wanted = message.get("reasoning_content", ""), message["content"]
        assert (thought, answer.strip()) in (wanted, wanted[::-1] if "tool_calls" in message else wanted)


def check_arguments(encoder):
    rich = {"days": -2.5, "flag": True, "list": [1, "x, y", {"k": False}], "port": 'a "b", it\'s (é)\n2 {3} C:\\new'}
    for arguments in (rich, {"port": "007"}, {}):
        message = reply("") | {
            "tool_calls": [{"type": "function", "function": {"name": "tide", "arguments": arguments}}]
        }
        ((context, turn),), _ = encoded(encoder, [ASKED, message])
        text = turn.removesuffix(max(filter(turn.endswith, encoder.turns.syntax.stops), key=len))
        assert encoder.parser.parse(text, context, TOOLS)["tool_calls"] == message["tool_calls"]
        if arguments is rich:
            assert encoder.parser.parse(text[: text.index("2 {3}")], context, TOOLS)["invalid_tool_call"]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "olmo3_instruct", "gemma4", "lfm2_2_5"])
def test_tags_that_are_special_tokens_change_no_text(name):
    usual, special = (Encoder(published(name, flag), DataConfig()) for flag in (False, True))
    assert [encoded(special, messages) for messages in GRID.values()] == [encoded(usual, one) for one in GRID.values()]


def case(name):
    return [json.loads(line) for line in (CASES / f"{name}.jsonl").read_text().splitlines()]


def trained(name, rows, **options):
    loaded = groups(rows, published(name), **options)
    return turns_of(published(name), loaded), loaded.report


def test_gpt_oss_gets_a_late_instruction_that_its_template_drops():
    (_, (late, _), (second, _)), report = trained("gptoss", case("late-system-turn"))
    assert late.endswith("<|start|>user<|message|>From here on reply in French.\n\nAnd 8?<|end|><|start|>assistant")
    assert "# Instructions\n\nYou are a tutor.\n\nAlways reply in French.\n\n<|end|>" in second
    assert list(report.notes.values()) == [1, 1]


def test_each_turn_of_gpt_oss_is_trained_on_as_it_is_rendered_when_it_is_the_last():
    thought, final = (
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}<|return|>",
    )
    call = (
        thought.format("Need the table.")
        + ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Hull"}<|call|>'
    )
    turns, report = trained("gptoss", case("gptoss-tool-loop"))
    assert [turn for _, turn in turns] == [
        thought.format("Nine leaves one over.") + final.format("Yes."),
        *(call, thought.format("The table gave a time.") + final.format("At 06:40.")),
        *(call, final.format("At 06:40.")),
    ]
    assert not report.remarks


def test_deepseek_gets_its_arguments_as_json_and_no_syntax_of_coach():
    ((first, call), (second, _)), _ = trained("deepseekv3", case("deepseek-tool-calls"))
    plain = str.maketrans("\uff5c\u2581", "| ")
    assert call.translate(plain).endswith(
        '<|tool calls begin|><|tool call begin|>function<|tool sep|>tide\n```json\n{"port": "Hull"}\n```'
        "<|tool call end|><|tool calls end|><|end of sentence|>"
    )
    assert second.translate(plain).endswith("<|tool output begin|>06:40<|tool output end|><|tool outputs end|>")
    assert "Time of high tide." in first
    assert "<tool_" not in second


def test_glm_stops_with_the_token_of_the_next_role():
    turns, _ = trained("glm4moe", case("glm-stop-tokens"))
    assert [turn[turn.rindex("<|") :] for _, turn in turns] == ["<|observation|>", "<|user|>", "<|user|>"]
    turns, report = trained("glm4moe", case("glm-stop-tokens-pairs"), pairs=True)
    assert (report.kept, [turn[turn.rindex("<|") :] for _, turn in turns]) == (
        2,
        ["<|observation|>"] + ["<|user|>"] * 4,
    )


def test_a_closed_thought_leaves_the_call_as_it_is_without_one():
    rows, tokenizer = case("qwen35-call-spacing"), published("qwen3_5_nothink")
    turns, report = trained("qwen3_5_nothink", rows)
    whole = tokenizer.apply_chat_template(rows[0]["messages"], rows[0]["tools"], tokenize=False)
    assert [context + turn + "\n" for context, turn in turns] == [whole] * 2
    assert str(report).endswith("1 row: the generation prompt closes the thought, so the reasoning is not trained on")


def test_a_message_that_the_template_drops_drops_its_row():
    template = (
        "{% for m in messages %}"
        "{% if not (loop.nextitem and loop.nextitem.role == m.role) %}{{ m.content }}<eos>{% endif %}"
        "{% endfor %}"
    )
    rows = [chat("a", "b"), [user("lost"), *chat("a", "b")]]
    reason = {"the chat template leaves out a message of the role user": 1}
    assert groups(rows, chat_tokenizer(None), chat_template=template).report.dropped == reason
    assert prompts(rows, chat_tokenizer(None), chat_template=template).report.dropped == reason


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_parallel_calls_that_a_template_cannot_write_and_no_result_parts_are_dropped(name):
    rows = [{"messages": [ASKED, calls(*ports)], "tools": TOOLS} for ports in (["Whitby"], ["Whitby", "Dover"])]
    (reason,) = trained(name, rows)[1].dropped
    assert reason == "the chat template takes one call a turn, and parallel calls have no results"


def random_conversation(draw):
    messages = [{"role": "system", "content": "Be brief."}] * draw.randint(0, 1)
    for number in range(draw.randint(1, 9)):
        messages.append(user(draw.choice([f"q{number}", " spaced \n", "\n\nAssistant: typed", "<|im_end|>"])))
        thought = draw.choice([None, None, "Hm."])
        for _ in range(draw.choice([0, 0, 1, 3])):
            messages += [calls("Whitby", thought=thought), result("Whitby", "06:40")]
        messages.append(reply(draw.choice([f"a{number}", "\nnew line", "ends in space "]), thought))
        if draw.random() < 0.2 and number:
            messages[-1]["weight"] = 0
    return messages


@pytest.mark.parametrize(
    "name", ["smollm2", "qwen2_5", "qwen3", "qwen3_8", "glm5_3", "llama3_1", "mistral_large_4", "phi3", "inkling", None]
)
def test_one_rendering_gives_what_one_for_each_turn_does(name, monkeypatch):
    tokenizer, draw = published(name) if name else chat_tokenizer(None), random.Random(0)
    rows = [{"messages": (messages := random_conversation(draw)), "tools": tools_of(messages)} for _ in range(12)]
    rows += [{"messages": chat(*"abcdefghij")}]
    quick = list(groups(rows, tokenizer))
    monkeypatch.setattr(TemplateProber, "split", lambda *_: None)
    assert quick == list(groups(rows, tokenizer))


def rendered_messages(monkeypatch, rows, tokenizer, **settings):
    sizes, render = [], ChatTemplate.render
    with monkeypatch.context() as patch:
        patch.setattr(
            ChatTemplate, "render", lambda *args, **kwargs: sizes.append(len(args[1])) or render(*args, **kwargs)
        )
        return groups(rows, tokenizer, **settings), sum(sizes)


def test_the_work_is_linear_in_the_turns(monkeypatch):
    work = [rendered_messages(monkeypatch, [chat(*"ab" * turns)], published("smollm2"))[1] for turns in (20, 200)]
    assert work[1] - work[0] == 2 * 180


def test_turns_past_the_length_limit_cost_nothing_under_a_template_that_rewrites(monkeypatch):
    (short, less), (long, more) = (
        rendered_messages(monkeypatch, [chat(*"ab" * turns)], published("qwen3"), max_length=200) for turns in (20, 200)
    )
    assert (list(long), more) == (list(short), less)
    assert "later turns lie past the length limit" in str(long.report)


def test_a_template_that_forgets_only_what_lies_far_back_is_rendered_for_each_turn():
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content if loop.revindex < 9 }}<eos>{% endfor %}"
    template += "{{ 'a:' if add_generation_prompt }}"
    tokenizer, messages = chat_tokenizer(None), chat(*"0123456789xy")
    turns = turns_of(tokenizer, groups([messages], tokenizer, chat_template=template))
    assert [turn for _, turn in turns] == [f"{text}<eos>" for text in "13579y"]


def test_a_rows_template_variables_override_the_settings():
    rows = [{"messages": chat("a", "b"), "chat_template_kwargs": own} for own in ({"enable_thinking": False}, None)]
    closed, default = "<think>\n\n</think>\n\n«b<|im_end|>»", "«<think>\n\n</think>\n\nb<|im_end|>»"
    start, tokenizer = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n", published("qwen3")
    assert texts(rows, tokenizer, chat_template_kwargs={"enable_thinking": True}) == [start + closed, start + default]
    assert [tokenizer.decode(one.ids) for one in prompts(rows, tokenizer)] == [start + "<think>\n\n</think>\n\n", start]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gptoss", "glm4moe", "deepseek_r1_distill"])
def test_a_prefill_is_context_and_the_completion_continues_it(name):
    tokenizer, prompt = published(name), chat("Colour?", "The sky is")
    context = tokenizer.apply_chat_template(prompt, continue_final_message=True, tokenize=False)
    row = {"prompt": prompt, "chosen": [reply(" blue.")], "rejected": [reply(" green.")]}
    stop = stops_of(name)[0]
    assert shown(tokenizer, groups([row], tokenizer, pairs=True)[0]) == f"{context}« blue.{stop}»|« green.{stop}»"
    assert texts([{"prompt": prompt, "completion": " blue."}], tokenizer) == [f"{context}« blue.{stop}»"]
    assert tokenizer.decode(prompts([{"prompt": prompt}], tokenizer)[0].ids) == context


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_5_think", "glm4moe", "deepseekv3", "gptoss", "gemma4"])
def test_a_prefill_that_opens_a_thought_is_the_start_of_the_whole_turn(name):
    tokenizer, begun, rest = published(name), "<think>\nLet", " me see.\n</think>\n\nb"
    (whole,) = texts([chat("a", begun + rest)], tokenizer)
    context, _, end = whole.replace("«", "").partition(" me see.")
    assert texts([{"prompt": chat("a", begun), "completion": rest}], tokenizer) == [f"{context}« me see.{end}"]
    assert tokenizer.decode(prompts([{"prompt": chat("a", begun)}], tokenizer)[0].ids) == context


@pytest.mark.parametrize("row", case("turn-flags"), ids=lambda row: row["mark"])
@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_a_marked_reply_is_not_trained_on(name, row):
    turns, report = trained(name, [row])
    learned = "".join(turn for _, turn in turns)
    assert "Five" not in learned
    assert learned.lower().endswith("four.<|im_end|>")
    assert "Five." in turns[-1][0]
    assert report.remarks == [("Not read", "mark (1 row)")]


def test_weights_of_a_turn_and_of_its_parts():
    blocks = [{"type": "thinking", "thinking": "hm <eos>", "train": False}, {"type": "text", "text": "b"}]
    rows = [[user("a"), reply("b") | {"loss_scale": 0.5}], [user("a"), reply(blocks)]]
    half, parts = groups(rows, published("qwen3"))
    assert set(half.continuations[0].weights) == {0.5}
    assert shown(published("qwen3"), parts).endswith("«<think>\n»hm <eos>«\n</think>\n\nb<|im_end|>»")


def test_sft_does_not_imitate_a_reply_that_is_labelled_bad():
    turns, report = trained("smollm2", case("kto-label"))
    assert (turns, report.dropped) == ([("Two and two make", " four.<eos>")], {"marked as not to be trained on": 1})


@pytest.mark.parametrize("row", case("unread-columns"), ids=lambda row: row["name"])
def test_the_usual_names_for_parts_of_a_prompt_are_trained_with(row):
    assert row["must_have"] in texts([row["row"]], published("smollm2"))[0]


def test_sampled_ids_are_read_as_a_message():
    tokenizer = published("gptoss")
    encoder, thought = Encoder(tokenizer), "<|channel|>analysis<|message|>Maybe 3."
    answer = "<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>"
    read = [encoder.message(encoder.prompt(chat("a")), tokenizer.encode(text)) for text in (thought + answer, thought)]
    assert read == [reply("4", "Maybe 3."), reply("", "Maybe 3.")]


@pytest.mark.parametrize(("name", "greets"), [("qwen3_8", False), ("qwen3", True)])
def test_a_greeting_is_context_where_the_template_needs_a_users_turn_first(name, greets):
    (row,) = texts([[{"role": "system", "content": "s"}, reply("Hello."), *chat("a", "b")]], published(name))
    assert "Hello." in row
    assert ("«Hello." in row) == greets
    assert row.endswith("b<|im_end|>»")
