import json

import pytest

from coach.cli.main import main, settings_of
from coach.data import load_groups
from coach.data.rows import to_json
from coach.models import Actor
from coach.strategies import NaiveStrategy
from tests.data.helpers import jsonl
from tests.tiny import EOS, tiny_config, tiny_tokenizer


@pytest.fixture(scope="module")
def pretrain(tmp_path_factory):
    """A folder without weights, which the command must not need."""
    folder = tmp_path_factory.mktemp("model")
    tiny_config("gpt2", max_position_embeddings=32).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(pretrain, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COACH_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def run(rows, *flags):
        jsonl(tmp_path / "a.jsonl", rows)
        main(["data", "--pretrain", pretrain, "--data", "a.jsonl", *flags])
        return capsys.readouterr()

    return run


def test_an_adapter_has_its_bases_tokenizer_and_limit(run, gpt2_folder, tmp_path):
    NaiveStrategy().save_adapter(Actor.from_pretrained(gpt2_folder, lora_rank=1), tmp_path / "adapter")
    rows = ["the" + " film" * 200]
    assert run(rows, "--pretrain", "adapter").out == run(rows, "--pretrain", gpt2_folder).out != run(rows).out


def test_the_summary_counts_rows_and_tokens_and_marks_the_trained_ones(run):
    rows = [{"prompt": "the film", "completion": " was good"}, {"prompt": "the", "completion": " ", "id": 1}]
    assert run(rows).out.splitlines() == [
        "Read as:    supervised",
        "Layout:     prompt and completion",
        "Rows:       1 row of prompt and completion: 2 read, 1 dropped (no text to train on)",
        "Tokens:     7, of which 4 are trained on",
        "Lengths:    shortest 7, median 7, 95th percentile 7, longest 7",
        "Not read:   id (1 row)",
        "Dropped:    1, no text to train on; the first is a.jsonl, row 2",
        "",
        "--- Row 1 (trained tokens in [[ ]])",
        "the film[[ was good<eos>]]",
    ]


def test_json_puts_only_the_rows_on_standard_output(run):
    tokenizer = tiny_tokenizer()
    printed = run([{"prompt": "the film", "chosen": " was", "rejected": " and"}], "a.jsonl:2", "--json")
    sides = [{"ids": [*tokenizer(side).input_ids, EOS], "weights": [1, 1]} for side in (" was", " and")]
    row = {"prefix": tokenizer("the film").input_ids, "continuations": sides}
    assert [json.loads(line) for line in printed.out.splitlines()] == [row] * 3
    assert printed.err.startswith("Read as:    pairs\n")


@pytest.mark.parametrize(
    ("row", "flags", "kind", "last"),
    [
        ({"prompt": "the", "level": 1}, [], "prompts", "the"),
        ({"messages": [{"role": "user", "content": "a"}]}, [], "prompts", "Assistant:"),
        ({"prompt": "the", "chosen": " film", "rejected": " story"}, [], "pairs", "[[ story<eos>]]"),
        (
            {"prompt": "the", "chosen": " film", "rejected": " story"},
            ["--kind", "supervised"],
            "supervised",
            "the[[ film<eos>]]",
        ),
        ({"x": "a", "y": "b"}, ["--columns", "{question: x, answer: y}"], "supervised", "Assistant:[[ b<eos>]]"),
    ],
)
def test_the_kind_follows_the_layout_or_the_flag(run, row, flags, kind, last):
    lines = run([row], *flags).out.splitlines()
    assert (lines[0], lines[-1]) == (f"Read as:    {kind}", last)


def test_the_held_out_rows_are_reported(run):
    assert "Evaluation: 1 row of text: 1 read" in run(list("abcd"), "--eval_ratio", "0.25").out


def test_the_split_is_that_of_a_run(run):
    rows = [f"the {number}" for number in range(20)]
    settings = settings_of("sft")[0](pretrain="", data=[], eval_ratio=0.5)
    train, _ = load_groups(rows, None, tiny_tokenizer(), settings, seed=settings.seed, pairs=False)
    assert run(rows, "--eval_ratio", "0.5", "--json").out.splitlines() == list(map(to_json, train))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing.jsonl"], "missing.jsonl: no such file"),
        (["--max_length", "33"], "more than the model's 32 positions"),
        (["--encoding", "klingon"], "unknown encoding 'klingon'"),
        (["--kind", "prompts", "--action_weight", "2"], "action_weight applies to supervised rows"),
    ],
)
def test_a_mistake_ends_with_its_message(run, flags, message):
    with pytest.raises(SystemExit, match=f"coach: error: .*{message}"):
        run(["the film"], *flags)
