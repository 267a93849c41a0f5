import re
from ast import literal_eval
from itertools import permutations, product

import pyarrow.parquet as pq
import pytest

from coach import CoachError
from coach.config.data import DataConfig
from coach.data import load_groups, load_prompts
from coach.rewards import load_reward, write_knights_and_knaves
from coach.rewards.reward_set import rules_for


def read(folder, *names):
    return [row for name in names for row in pq.read_table(folder / f"{name}.parquet").to_pylist()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_knights_and_knaves(path := tmp_path_factory.mktemp("kk") / "new", range(2, 9), train=6, test=2)
    return path


def is_true(text, roles):
    """Reads the English, and so shares nothing with the generator."""
    if " if and only if " in text:
        return len({is_true(half, roles) for half in text.split(" if and only if ")}) == 1
    if text.startswith("if "):
        condition, consequence = text.removeprefix("if ").split(" then ")
        return not is_true(condition, roles) or is_true(consequence, roles)
    for word, join in ((" and ", all), (" or ", any)):
        if word in text:
            return join(is_true(half, roles) for half in text.split(word))
    return (roles[text.split()[0]] == text.endswith("knight")) != (" not " in text)


def worlds_of(row):
    claims = dict(re.findall(r'(\w+) says: "(.*)\."', row["quiz"]))
    return claims, [dict(zip(claims, roles, strict=True)) for roles in product([True, False], repeat=len(claims))]


def test_each_puzzle_has_one_solution_and_it_is_the_stated_one(folder):
    rows = read(folder, "train", "test")
    assert sorted(len(row["names"]) for row in rows) == sorted([*range(2, 9)] * 8)
    for row in rows:
        claims, worlds = worlds_of(row)
        [roles] = [one for one in worlds if all(is_true(claims[name], one) == one[name] for name in one)]
        assert list(roles.items()) == list(zip(row["names"], row["solution"], strict=True))
        lines = row["reward_model"]["ground_truth"]["solution_text_format"].splitlines()
        assert [is_true(line[4:], roles) for line in lines] == [True] * len(roles)


def test_each_step_of_the_reasoning_follows(folder):
    for row in read(folder, "train", "test"):
        (claims, worlds), supposed, refuted = worlds_of(row), [], False
        for step in row["cot_repeat_steps"]:
            name, role = re.search(r"(\w+) is a (knight|knave)", step).groups()
            assert step.startswith("Go back") == refuted
            if refuted := step.startswith("Then"):
                left = [one for one in worlds if all(one[who] == knight for who, knight in supposed)]
                assert (name, role == "knight") in supposed
                assert {is_true(claims[name], one) for one in left} == {role == "knave"} == {"says is true" in step}
                continue
            if step.startswith("Go back"):  # past everyone for whom both roles have failed
                while not (last := supposed.pop())[1]:
                    pass
                assert last == (name, True)
            supposed.append((name, role == "knight"))
        assert not refuted
        assert sorted(supposed) == sorted(zip(row["names"], row["solution"], strict=True))


def test_no_puzzle_comes_twice_under_other_names_or_in_another_order(tmp_path):
    def renamed(claim, order):
        if isinstance(claim[1], int):
            return claim[0], order[claim[1]]
        halves = [renamed(half, order) for half in claim[1:]]
        return claim[0], *(halves if claim[0] == "->" else sorted(halves))

    write_knights_and_knaves(tmp_path, [2])
    puzzles = [literal_eval(row["statements"]) for row in read(tmp_path, "train", "test")]
    forms = [
        {frozenset((order[i], renamed(claim, order)) for i, claim in enumerate(one)) for order in permutations([0, 1])}
        for one in puzzles
    ]
    assert len(set(map(frozenset, forms))) == len(puzzles) == 250


def test_the_seed_decides_and_the_test_puzzles_stay_as_train_grows(tmp_path):
    for name, options in {"a": {"train": 2}, "b": {"train": 5}, "c": {"train": 2, "seed": 1}}.items():
        write_knights_and_knaves(tmp_path / name, test=3, **options)
    a, b, c = (read(tmp_path / name, "test", "train") for name in "abc")
    assert a == b[:5]
    assert not {row["statements"] for row in a} & {row["statements"] for row in c}


def test_the_sft_rows_score_3_and_start_from_the_prompts_own_tokens(folder, tokenizer):
    config = DataConfig(max_length=20000)
    prompts, _ = load_prompts(folder / "train.parquet", None, tokenizer, config, seed=0)
    groups, _ = load_groups(folder / "sft.parquet", None, tokenizer, config, seed=0, pairs=False)
    assert [group.prefix for group in groups] == [prompt.ids for prompt in prompts]
    assert rules_for(prompts) == ["kk"]
    given = [prompt.content for prompt in prompts], [row["completion"] for row in read(folder, "sft")]
    assert load_reward("kk")(*given, reward_model=[prompt.columns["reward_model"] for prompt in prompts]) == [3] * 42


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"people": [9]}, "from 2 to 8"),
        ({"people": [3, 3]}, "different numbers"),
        ({"test": 0}, "at least 1"),
        ({"names": ["Al", "al", "Bo"]}, "different words"),
        ({"names": ["Al", "McKnight", "Bo"]}, "none a role"),
        pytest.param({"people": [3, 2], "train": 900}, r"2 people make only 301 different", marks=pytest.mark.slow),
    ],
)
def test_bad_settings_write_nothing(tmp_path, options, message):
    with pytest.raises(CoachError, match=message):
        write_knights_and_knaves(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_files_are_never_overwritten(folder):
    with pytest.raises(CoachError, match="exists: give a new folder"):
        write_knights_and_knaves(folder)
