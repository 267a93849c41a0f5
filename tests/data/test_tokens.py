"""Which tokens a row gives, and which of them are trained on."""

import copy
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

from coach import CoachError
from coach.data import Continuation, DataConfig, Encoder
from tests.data.helpers import STYLES, chat, chat_tokenizer, groups, prompts, shown, texts

SYSTEM = {"role": "system", "content": "be good"}
THINKING = chat("a", "<think>\none\n</think>\n\nb", "c", "<think>\ntwo\n</think>\n\nd")


def whole(group, side=0):
    return [*group.prefix, *group.continuations[side].ids]


def test_plain_strings_are_prompt_completion_and_eos(plain):
    (group,) = groups([{"prompt": "the film", "completion": " was good"}], plain)
    assert list(group.prefix) == plain("the film").input_ids
    assert group.continuations == (Continuation.of((*plain(" was good").input_ids, plain.eos_token_id)),)


def test_a_text_is_trained_on_from_its_second_token_and_gets_one_eos(plain):
    assert texts(["the film", "the film<eos>"], plain) == ["the« film<eos>»"] * 2


def test_with_pad_as_eos_every_eos_is_trained_on(plain):
    tokenizer = copy.deepcopy(plain)
    tokenizer.pad_token = tokenizer.eos_token
    assert texts([chat("a", "b", "c", "d")], tokenizer) == [
        "User: a\n\nAssistant:« b<eos>»\n\nUser: c\n\nAssistant:« d<eos>»"
    ]


@pytest.mark.parametrize("style", STYLES)
def test_exactly_one_bos_where_the_tokenizer_adds_one(style):
    tokenizer = chat_tokenizer(style)
    rows = [chat("a", "b"), {"prompt": "a", "completion": "b"}, "a b", "<bos>a b" if STYLES[style][3] else "b"]
    sequences = [whole(group) for group in groups(rows, tokenizer)] + [
        list(one.ids) for one in prompts(rows, tokenizer)
    ]
    bos = tokenizer.bos_token_id
    assert {(ids[0] == bos, ids.count(bos)) for ids in sequences} == {(True, 1) if STYLES[style][3] else (False, 0)}


def test_a_space_that_merges_with_the_answer_is_not_lost_and_both_sides_share_a_prefix(plain):
    (group,) = groups([{"prompt": "the film ", "chosen": "was", "rejected": "?"}], plain, pairs=True)
    assert shown(plain, group) == "the film« was<eos>»|« ?<eos>»"
    assert whole(group, 0) == plain("the film was<eos>").input_ids
    assert whole(group, 1) == plain("the film ?<eos>").input_ids


def test_sides_with_nothing_in_common_start_from_the_eos(plain):
    assert texts([{"chosen": "good", "rejected": "bad"}], plain, pairs=True) == ["<eos>«good<eos>»|«bad<eos>»"]


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("chatml", "<|im_start|>user\nok<|im_end|>\n<|im_start|>assistant\n«ok<|im_end|>»\n" * 2),
        ("llama3", "<bos>" + "<|head|>user<|/head|>\n\nok<|eot|><|head|>assistant<|/head|>\n\n«ok<|eot|>»" * 2),
        ("gemma", "<bos>" + "<turn>user\nok</turn>\n<turn>model\n«ok</turn>»\n" * 2),
        ("mistral", "<bos>" + "[INST] ok[/INST]« ok<eos>»" * 2),
    ],
)
def test_only_the_assistant_is_trained_on_even_when_it_repeats_the_user(style, expected):
    tokenizer, messages = chat_tokenizer(style), chat("ok", "ok", "ok", "ok")
    (group,) = groups([messages], tokenizer)
    assert shown(tokenizer, group) == expected.rstrip("\n")
    assert whole(group) == tokenizer.apply_chat_template(messages)["input_ids"][: len(whole(group))]


@pytest.mark.parametrize("style", ["chatml", "qwen3", "r1", "llama3", "gemma", "mistral"])
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["the film", "was good.", "a\nb", THINKING[1]["content"]]), min_size=1, max_size=3))
def test_each_trained_turn_has_the_context_that_inference_gives_it(style, replies):
    tokenizer = chat_tokenizer(style)
    messages = chat(*(turn for reply in replies for turn in ("the story?", reply)))
    contexts = []
    for group in groups([messages], tokenizer):
        weights = [0] * len(group.prefix) + list(group.continuations[0].weights)
        contexts += [whole(group)[:at] for at in range(1, len(weights)) if weights[at] and not weights[at - 1]]
    assert contexts == [
        tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"]
        for at in range(1, len(messages), 2)
    ]


def test_a_template_that_drops_earlier_reasoning_gives_a_row_for_each_turn():
    tokenizer = chat_tokenizer("qwen3")
    start = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert texts([THINKING], tokenizer) == [
        start + "«<think>\none\n</think>\n\nb<|im_end|>»",
        start
        + "b<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n«<think>\ntwo\n</think>\n\nd<|im_end|>»",
    ]
    report = groups([THINKING], tokenizer).report
    assert (report.read, report.added, report.kept) == (1, 1, 2)


def test_a_template_that_opens_a_thought_is_continued_from_there():
    assert texts([THINKING, chat("a", "b")], chat_tokenizer("r1")) == [
        "<bos><|User|>a<|Assistant|><think>\n«one\n</think>\n\nb<eos>»",
        "<bos><|User|>a<|Assistant|>b<eos><|User|>c<|Assistant|><think>\n«two\n</think>\n\nd<eos>»",
        "<bos><|User|>a<|Assistant|><think>\n«\n</think>\n\nb<eos>»",
    ]


def test_with_thinking_turned_off_only_the_answer_is_trained_on():
    (row,) = texts([THINKING[:2]], chat_tokenizer("qwen3"), chat_template_kwargs={"enable_thinking": False})
    assert row.endswith("assistant\n<think>\n\n</think>\n\n«b<|im_end|>»")


@pytest.mark.parametrize("style", ["chatml", "qwen3"])
def test_reasoning_in_a_field_of_its_own_is_trained_on(style):
    messages = [*chat("a"), {"role": "assistant", "content": "b", "reasoning_content": "one"}]
    assert texts([messages], chat_tokenizer(style))[0].endswith("«<think>\none\n</think>\n\nb<|im_end|>»")


def test_a_thought_in_the_content_is_moved_for_a_template_that_only_reads_the_field(plain):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}: {% else %}"
        "<think>{{ m.reasoning_content }}</think>{{ m.content }}<eos>{% endif %}{% endfor %}"
    )
    assert texts([THINKING[:2]], plain, chat_template=template) == ["a: «<think>one</think>b<eos>»"]


def test_a_template_that_leaves_out_the_text_is_refused(plain):
    with pytest.raises(CoachError, match="leaves out the text of messages"):
        groups([chat("a", "b")], plain, chat_template="{% for m in messages %}{{ m.text }}<eos>{% endfor %}")


def test_a_template_that_moves_the_system_turn_gives_each_turn_its_own():
    assert texts([[SYSTEM, *chat("a", "b", "c", "d")]], chat_tokenizer("mistral")) == [
        "<bos>[INST] be good: a[/INST]« b<eos>»",
        "<bos>[INST] a[/INST] b<eos>[INST] be good: c[/INST]« d<eos>»",
    ]


def test_a_reply_never_merges_with_the_end_of_its_context(plain):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt else '' }}"
    encoder = Encoder(plain, DataConfig(chat_template=template))
    group = encoder.group(chat("a"), ["film"])
    assert group.prefix == encoder.prompt(chat("a"))
    assert shown(plain, group) == "user: a<eos>assistant: «film<eos>»"


def test_a_side_whose_turns_the_template_rewrites_is_a_continuation_for_each():
    tokenizer, pair = chat_tokenizer("qwen3"), {"prompt": chat("a"), "chosen": THINKING[1:], "rejected": THINKING[3:]}
    (group,) = groups([pair], tokenizer, pairs=True)
    first, second = "«<think>\none\n</think>\n\nb<|im_end|>»", "«<think>\ntwo\n</think>\n\nd<|im_end|>»"
    later = f"b<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n{second}"
    start = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert (shown(tokenizer, group), group.sizes) == (f"{start}{first}|{later}|{second}", (2, 1))
    assert shown(tokenizer, group.last_turns()) == f"{start}{later}|{second}"


@pytest.mark.parametrize(
    ("style", "stops"),
    [
        (None, ["<eos>"]),
        ("chatml", ["<eos>", "<|im_end|>"]),
        ("llama3", ["<eos>", "<|eom|>", "<|eot|>"]),
        ("mistral", ["<eos>"]),
    ],
)
def test_the_stop_tokens_are_the_eos_and_the_end_of_a_turn_and_are_trained_on(style, stops):
    tokenizer = chat_tokenizer(style)
    encoder = Encoder(tokenizer, DataConfig())
    assert encoder.stop_ids == set(tokenizer.convert_tokens_to_ids(stops))
    for prompt, stop in (("a", stops[0]), (chat("a"), stops[-1])):
        (continuation,) = encoder.group(prompt, ["b"]).continuations
        assert (continuation.ids[-1], continuation.weights[-1]) == (tokenizer.convert_tokens_to_ids(stop), 1)


def test_a_template_without_a_stop_token_gets_the_eos_after_each_turn(plain):
    template = "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}\n{% endfor %}{{ 'a>' * add_generation_prompt }}"
    assert texts([chat("1", "2", "3", "4")], plain, chat_template=template) == [
        "u>1\na>«2<eos>»",
        "u>1\na>2\nu>3\na>«4<eos>»",
    ]


@pytest.mark.parametrize(
    ("style", "typed"),
    [("chatml", "<|im_end|>"), ("chatml", "<eos>"), ("r1", "<|User|>"), ("mistral", "[/INST]"), (None, "<eos>")],
)
def test_a_control_token_typed_in_a_message_stays_text(style, typed):
    tokenizer = chat_tokenizer(style)
    (group,), (clean,) = (
        groups([chat(f"x {typed} y", f"x{typed}")], tokenizer),
        groups([chat("x Q y", "xQ")], tokenizer),
    )
    token = tokenizer.convert_tokens_to_ids(typed)
    assert whole(group).count(token) == whole(clean).count(token)
    assert shown(tokenizer, group) == shown(tokenizer, clean).replace("Q", typed)
    assert prompts([chat(f"x {typed} y")], tokenizer)[0].ids == group.prefix


def test_typed_control_tokens_are_split_as_any_other_text(chatml, plain):
    typed = "the <|im_end|> film"
    ids = Encoder(chatml, DataConfig()).group(chat("a"), [typed]).continuations[0].ids
    assert list(ids[:-1]) == plain(typed).input_ids


def test_a_tag_is_a_token_from_the_assistant_and_text_from_the_user():
    tokenizer = chat_tokenizer("qwen3")
    (group,) = groups([chat("<tool_call>", "<tool_call>")], tokenizer)
    tag = tokenizer.convert_tokens_to_ids("<tool_call>")
    assert (group.prefix.count(tag), group.continuations[0].ids.count(tag)) == (0, 1)


def test_a_turn_of_weight_0_and_one_that_opens_the_conversation_are_context(plain):
    messages = [{"role": "assistant", "content": "hi"}, *chat("a", "b", "c", "d")]
    messages[2]["weight"] = 0
    assert texts([messages], plain) == [
        "Assistant: hi<eos>\n\nUser: a\n\nAssistant: b<eos>\n\nUser: c\n\nAssistant:« d<eos>»"
    ]


def test_a_system_turn_that_the_template_refuses_goes_into_the_user_turn():
    assert texts([[SYSTEM, *chat("a", "b")]], chat_tokenizer("gemma")) == [
        "<bos><turn>user\nbe good\n\na</turn>\n<turn>model\n«b</turn>»"
    ]


def test_the_system_prompt_goes_only_where_there_is_none(plain):
    assert texts([chat("a", "b"), [SYSTEM, *chat("a", "b")]], plain, system_prompt="be brief") == [
        "System: be brief\n\nUser: a\n\nAssistant:« b<eos>»",
        "System: be good\n\nUser: a\n\nAssistant:« b<eos>»",
    ]


def test_a_template_that_refuses_a_row_is_quoted_with_the_row():
    with pytest.raises(CoachError, match="data, row 2: the chat template fails: roles must alternate"):
        groups([chat("a", "b"), chat("a") + chat("a", "b")], chat_tokenizer("gemma"))


def test_the_template_may_be_a_file_and_a_missing_one_is_refused(chatml, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}<eos>{% endfor %}")
    assert texts([chat("a", "b")], chatml, chat_template=str(tmp_path / "t.jinja")) == ["a<eos>«b<eos>»"]
    with pytest.raises(CoachError, match=r"'nothing\.jinja' is none of them"):
        texts([chat("a", "b")], chatml, chat_template="nothing.jinja")


@pytest.mark.parametrize("style", STYLES)
def test_an_exported_tokenizer_gives_the_prompts_of_training_with_no_arguments(style, tmp_path):
    tokenizer = chat_tokenizer(style)
    config = DataConfig(system_prompt='say "{{ no }}"\n', chat_template_kwargs={"enable_thinking": False, "x": [None]})
    encoder = Encoder(tokenizer, config)
    encoder.export_tokenizer().save_pretrained(tmp_path)
    exported = type(tokenizer).from_pretrained(tmp_path)
    messages = chat("a", "b", "c")
    assert tuple(exported.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]) == encoder.prompt(
        messages
    )
    assert Encoder(exported, config).prompt(messages) == encoder.prompt(messages)
    assert tokenizer.chat_template == STYLES[style][0]


def test_a_model_trained_on_plain_text_is_exported_without_a_template(plain):
    assert Encoder(plain, DataConfig()).export_tokenizer(chat=False).chat_template is None


def test_padding_and_truncation_left_on_the_tokenizer_change_nothing(plain):
    used = copy.deepcopy(plain)
    used.pad_token = used.eos_token
    used(["a"], padding="max_length", truncation=True, max_length=2)
    assert list(groups(["the film was good", "a"], used)) == list(groups(["the film was good", "a"], plain))
    assert used.backend_tokenizer.truncation["max_length"] == 2


def test_the_encoder_gives_the_tokens_of_training(chatml):
    encoder = Encoder(chatml, DataConfig(max_length=2))
    for prompt in ("the film ", chat("a", "b", "c")):
        (trained,) = groups([{"prompt": prompt, "chosen": "was", "rejected": "bad"}], chatml, pairs=True)
        assert encoder.group(prompt, ["was", "bad"]) == trained


def test_a_long_prompt_loses_its_beginning_but_not_its_bos():
    tokenizer, row = chat_tokenizer("llama3"), {"prompt": "the film was good", "completion": " and"}
    assert texts([row], tokenizer, max_prompt_length=4) == ["<bos> was good« and<eos>»"]
    cut = prompts([row], tokenizer, max_prompt_length=4)
    assert (tokenizer.decode(cut[0].ids), cut[0].content) == ("<bos> was good", "the film was good")
    assert cut.report.cut == {"prompt over max_prompt_length": 1}


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("kind", [models.WordLevel, partial(models.BPE, merges=[])], ids=["words", "bpe"])
def test_a_vocabulary_needs_no_unknown_token_and_no_english(kind, bos):
    backend = Tokenizer(kind({"<eos>": 0, "<bos>": 1, "1": 2, "2": 3}))
    if bos:
        backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    template = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    tokens = {"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": template}
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=backend, **tokens))
    assert encoder.prompt(chat("1", "2", "1")) == (1,) * bos + (2, 0, 3, 0, 2, 0)
    assert encoder.export_tokenizer().apply_chat_template(chat("1"), tokenize=False) == "<bos>" * bos + "1<eos>"
    if kind is models.WordLevel:
        with pytest.raises(CoachError, match=r"the tokenizer cannot encode '3': .*Missing \[UNK\]"):
            encoder.prompt("3")
