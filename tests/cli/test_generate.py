import io
import json

import pytest

from coach.models import Actor
from coach.rollouts import responders
from coach.trainers import generate
from tests.cli.test_offline import coach, jsonl, refused
from tests.tiny import tiny_model


def greedy(tokenizer, text, tokens=6):
    ids = tokenizer(text, return_tensors="pt").input_ids
    written = tiny_model("gpt2").generate(ids, max_new_tokens=tokens, do_sample=False, pad_token_id=0)
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture
def flags(gpt2_folder):
    return {"pretrain": gpt2_folder, "temperature": 0, "max_new_tokens": 6}


def test_a_prompt_is_continued_as_transformers_does(flags, tokenizer, capsys):
    coach("generate", prompt="the film was", **flags)
    assert capsys.readouterr().out == greedy(tokenizer, "the film was") + "\n"


@pytest.mark.parametrize("prompt", ["007", "null", "a: b", "[1]"])
def test_a_prompt_stays_the_text_that_was_typed(prompt, flags, capsys):
    coach("generate", prompt=prompt, num_samples=2, **flags)
    assert [json.loads(line)["prompt"] for line in capsys.readouterr().out.splitlines()] == [prompt] * 2


def test_a_prompt_with_chat_goes_through_the_template(flags, tokenizer, capsys):
    coach("generate", prompt="the film", chat=True, system_prompt="good", **flags)
    assert capsys.readouterr().out == greedy(tokenizer, "System: good\n\nUser: the film\n\nAssistant:").strip() + "\n"


def test_a_file_gives_a_line_for_each_prompt_with_its_columns(flags, tokenizer, tmp_path, capsys):
    rows = [{"prompt": "the story was bad but", "id": 7}, {"prompt": "the", "id": 8}]
    coach("generate", data=jsonl(tmp_path / "a.jsonl", rows), **flags)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert lines == [row | {"response": greedy(tokenizer, row["prompt"]), "finished": False} for row in rows]


def test_samples_depend_on_the_seed_and_not_on_the_slices(gpt2_folder, tokenizer, tmp_path, capsys, monkeypatch):
    expected = generate(Actor(tiny_model("gpt2")), ["the"] * 3, tokenizer=tokenizer, max_new_tokens=6, num_samples=2)
    assert len(set(expected)) == 6
    monkeypatch.setattr(responders, "_SLICE_PROMPTS", 2)
    data = jsonl(tmp_path / "a.jsonl", [{"prompt": "the"}] * 3)
    for seed in (42, 1):
        coach("generate", pretrain=gpt2_folder, data=data, max_new_tokens=6, num_samples=2, seed=seed)
        found = [json.loads(line)["response"] for line in capsys.readouterr().out.splitlines()]
        assert (found == expected) == (seed == 42)


def test_a_chat_remembers_its_turns_until_it_is_cleared(flags, tokenizer, capsys, monkeypatch):
    contexts, responses = [], responders.responses

    def recording(actor, prompts, *args, **kwargs):
        contexts.append(tokenizer.decode(prompts[0].ids))
        return responses(actor, prompts, *args, **kwargs)

    monkeypatch.setattr("coach.cli.inference.responses", recording)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"the film\n\n{'x' * 200}\ngood\n/clear\nbad"))
    coach("generate", chat=True, **flags)
    first = greedy(tokenizer, "User: the film\n\nAssistant:").strip()
    assert contexts == [
        "User: the film\n\nAssistant:",
        f"User: the film\n\nAssistant: {first}<eos>\n\nUser: good\n\nAssistant:",
        "User: bad\n\nAssistant:",
    ]
    shown = capsys.readouterr()
    assert shown.out == "".join(greedy(tokenizer, context).strip() + "\n" for context in contexts)
    assert "leaves no room for a response" in shown.err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "give --prompt TEXT, --data FILE or --chat"),
        ({"prompt": "a", "data": "a.txt"}, "give --prompt TEXT"),
        ({"prompt": "a", "system_prompt": "b"}, "add --chat"),
        ({"prompt": "a", "max_rows": 1}, "max_rows has no effect without data"),
        ({"prompt": "a", "top_k": 5}, "top_k has no effect"),
        ({"chat": True, "num_samples": 2}, "num_samples has no effect"),
        ({"data": "a.txt", "eval_ratio": 0.5}, "eval_ratio has no effect"),
        ({"prompt": " "}, "empty"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(given, message, flags):
    refused(message, "generate", **flags, **given)
