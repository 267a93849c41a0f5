"""Which files of a folder are read."""

import re
from pathlib import Path

import pytest

from coach import CoachError
from coach.data.inputs import Source


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("a\n")
    return root


def found(folder, split=""):
    return [str(path.relative_to(folder)) for path in Source(f"{folder}{split}").locate()]


@pytest.mark.parametrize(
    ("rest", "held"),
    [
        ("chats.jsonl", "test.jsonl"),
        ("latest.jsonl", "chats_Val.csv"),
        ("training.jsonl", "chatsTestSet.jsonl"),
        ("chats.jsonl", "holdout/1.jsonl"),
        ("chats.jsonl", "testmini.jsonl"),
        ("chats.jsonl", "devtest.jsonl"),
        ("train/unit_tests.jsonl", "dev/1.jsonl"),
        ("train_test_split/a-train.jsonl", "train_test_split/a-test.jsonl"),
    ],
)
@pytest.mark.parametrize("evaluation", [False, True])
def test_a_held_out_file_beside_others_is_refused_with_names_that_work(tmp_path, rest, held, evaluation):
    with pytest.raises(CoachError, match="the folder has the splits") as refusal:
        Source(folder_of(tmp_path, rest, held)).locate(evaluation=evaluation)
    advised = [found(tmp_path, split) for split in re.findall(r"#\w+", str(refusal.value))]
    assert advised == [[held], [rest], sorted([held, rest])]


def test_the_demos_held_out_prompts_are_not_trained_on():
    demo = Path(__file__).parents[2] / "examples" / "demo"
    with pytest.raises(CoachError, match="has the splits held_out, train"):
        found(demo)
    assert (found(demo, "#train"), found(demo, "#held_out")) == (["prompts.txt"], ["held_out.txt"])


def test_files_of_one_split_need_no_name(tmp_path):
    assert found(folder_of(tmp_path, "train-1.jsonl", "extra.jsonl")) == ["extra.jsonl", "train-1.jsonl"]
    with pytest.raises(CoachError, match="no file in the folder is of 'test'"):
        found(tmp_path, "#test")


def test_what_is_no_data_is_passed_over_and_a_linked_folder_is_read(tmp_path):
    notes = ("README.txt", "LICENSE", "LICENSE-MIT.txt", "card.md", "make.py", ".git/x.json", "__MACOSX/a.csv")
    folder = folder_of(tmp_path / "data", "license_plates.jsonl", *notes)
    (folder / "more").symlink_to(folder_of(tmp_path / "elsewhere", "b.jsonl"))
    (folder / "again").symlink_to(folder)
    assert found(folder) == ["license_plates.jsonl", "more/b.jsonl"]


@pytest.mark.parametrize("name", ["b.xlsx", "b.jsonl.zst", "part-0001", "gone.jsonl"])
def test_a_file_that_cannot_be_read_is_refused(tmp_path, name):
    (folder_of(tmp_path, "a.jsonl") / name).symlink_to("nowhere" if name == "gone.jsonl" else "a.jsonl")
    with pytest.raises(CoachError, match=f"{name} (has no known format|is not a file).*rows would be missing"):
        found(tmp_path)
