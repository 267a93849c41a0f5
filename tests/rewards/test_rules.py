import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from coach import CoachError
from coach.data import Prompt
from coach.rewards import load_reward
from coach.rewards.reward_set import rules_for

DATA = Path(__file__).parents[3] / "shared" / "data"
CHATML = "<|im_start|>user\nUse <think> </think><answer> </answer>.<|im_end|>\n<|im_start|>assistant\n<think>"
ROLES = "(1) Ann is a knight\n(2) Mary Anne is a knave"
KK_ROW = {"data_source": "kk_logic", "reward_model": {"ground_truth": {"solution_text_format": ROLES}, "style": "rule"}}


def graded(rule, completion, prompt="Who?", **row):
    reward, columns = load_reward(rule), {name: [cell] for name, cell in row.items()}
    return reward([prompt], [completion], **columns)[0], reward.levels([prompt], [completion], **columns)[0]


def answered(answer):
    return f"Hm.</think><answer>{answer}</answer>"


def published(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not here")
    return DATA / name


@pytest.mark.parametrize(("name", "count"), [("3ppl_train", 900), ("3ppl_test", 100)])
def test_kk_gives_3_to_each_published_solution_and_less_with_any_role_flipped(name, count):
    columns = pq.read_table(published(f"kk/{name}.parquet")).to_pydict()
    prompts, kk = columns.pop("prompt"), load_reward("kk")
    thoughts = [" ".join(steps) for steps in columns["cot_repeat_steps"]]

    def scores(answers):
        texts = [f"{one}</think><answer>{answer}</answer>" for one, answer in zip(thoughts, answers, strict=True)]
        return kk(prompts, texts, **columns)

    assert scores(columns["solution_text_format"]) == scores(columns["solution_text"]) == [3] * count
    for flipped in range(3):
        people = (zip(*row, strict=True) for row in zip(columns["names"], columns["solution"], strict=True))
        answers = [
            " ".join(f"{who} is a {'knight' if role != (i == flipped) else 'knave'}" for i, (who, role) in enumerate(p))
            for p in people
        ]
        assert scores(answers) == [-0.5] * count


def test_gsm8k_accepts_each_reference_answer_and_rejects_it_when_off_by_one():
    rows = [json.loads(line) for line in published("gsm8k_test.jsonl").read_text("utf-8").splitlines()]
    questions, answers, gsm8k = [r["question"] for r in rows], [r["answer"] for r in rows], load_reward("gsm8k")
    assert gsm8k(questions, answers, answer=answers) == [1] * 1319
    parts = [(work, int(result.replace(",", ""))) for work, result in (one.split("####") for one in answers)]
    for form in ("#### {}", "\\boxed{{{:,}}}", "So it is ${:,}.00."):
        for offset in (-1, 0, 1):
            completions = [work + form.format(result + offset) for work, result in parts]
            assert gsm8k(questions, completions, answer=answers) == [offset == 0] * 1319


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (answered(ROLES), (3, 1)),
        (answered("MARY  ANNE is a\nKnave, ann is a knight.") + " bye", (3, 1)),
        (answered("Ann is a knave, Mary Anne is a knave"), (-0.5, 2)),
        (answered("Ann is a knight"), (-1, 3)),
        (answered("JoAnn is a knight, Mary Anne is a knave"), (-1, 3)),
        (answered(ROLES + " or Ann is a knave"), (-1, 3)),
        (answered(" \n"), (-1, 4)),
        ("<think>" + answered(ROLES), (-3, 4)),
        (answered(ROLES) + "</answer>", (-3, 4)),
        (f"<answer>{ROLES}</answer></think>", (-3, 4)),
        (f"</think><answer>{ROLES}", (-3, 4)),
        ("", (-3, 4)),
    ],
)
def test_kk_scores_and_levels(completion, expected):
    assert graded("kk", completion, CHATML, **KK_ROW) == expected
    messages = [{"role": "assistant", "content": completion}], [{"role": "user", "content": CHATML}]
    assert graded("kk", *messages, **KK_ROW) == expected


@pytest.mark.parametrize(
    ("prompt", "opens"),
    [
        (CHATML + "\nLet me see.", True),
        ("User: Who?\nAssistant: <think>\n", True),
        ([{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "<think>"}], True),
        ("Reason in <think> tags. Who?", False),
        ([{"role": "user", "content": "Start with <think>"}], False),
        (CHATML + "Hm.<|im_end|>\n<|im_start|>user\nWell?<|im_end|>\n<|im_start|>assistant\n", False),
    ],
)
def test_only_a_think_in_the_assistants_own_turn_counts(prompt, opens):
    scores = [graded("kk", start + answered(ROLES), prompt, **KK_ROW)[0] for start in ("", "<think>")]
    assert scores == ([3, -3] if opens else [-3, 3])


@pytest.mark.parametrize(
    ("completion", "truth", "level"),
    [
        *((form, "1,000", 1) for form in ("1000", "$1000", "1,000.", "1000.00", "\\boxed{\\$1{,}000}", "**1000**")),
        ("#### $1,000 for 3 days", 1000, 1),
        ("\\boxed{7} #### 5 #### 1000 and 2", 1000.0, 1),
        ("\\boxed{2} or \\boxed{\\text{about } 1000}, in 3 steps", "1000", 1),
        ("#### Step 2\nIt is 1000", "So 10*100=<<10*100=1000>>1000\n#### 1000", 1),
        ("#### 2. Add them up\n\\boxed{1000}", 1000, 1),
        ("#### 1000. It took 3 steps", 1000, 1),
        ("#### 1. Eggs\n9\n#### 2. Money\nShe makes $18.", 18, 1),
        ("#### 1. Eggs\n9\n#### 2. Money\nShe makes $18.", 2, 2),
        ("#### **2:** Money\n\\boxed{18} in 3 steps", 18, 1),
        ("\\boxed{24 \\text{ cm}^2}", 24, 1),
        ("\\boxed{12 \\text{ eggs in 3 days}}", 12, 1),
        ("\\boxed{\\text{12 eggs}} in 3 days", 12, 1),
        ("\\boxed{2\\frac{1}{2}}", 2.5, 1),
        ("pages 3-5", 5, 1),
        ("-$5", -5, 1),
        ("\N{MINUS SIGN}5", "-5", 1),
        ("\\boxed{\\frac{1}{2}}", ".5", 1),
        ("0", 0, 1),
        ("-5", 5, 2),
        ("1/2", 2, 2),
        ("1/0", 2, 2),
        ("1000.01", 1000, 2),
        ("1,0000", 1000, 2),
        ("12345678901234567890123456789012", "12345678901234567890123456789013", 2),
        ("No idea.", 1, 3),
    ],
)
def test_gsm8k_finds_and_compares_numbers(completion, truth, level):
    assert graded("gsm8k", completion, answer=truth) == (level == 1, level)


@pytest.mark.parametrize("rule", ["kk", "gsm8k"])
@pytest.mark.parametrize("size", [2**17, pytest.param(2**22, marks=pytest.mark.slow)])
def test_hostile_responses_take_linear_time(rule, size):
    reward, truth = load_reward(rule), [ROLES if rule == "kk" else 7]
    pieces = [
        "9",
        "1,",
        "1,000",
        "1.",
        " ",
        "#",
        "#### ",
        "-$",
        "{",
        "\\boxed{",
        "\\frac{1",
        "<answer>",
        "Ann ",
        "knave",
        "#### 1. a\n",
        "\\text{",
        "1 ",
        ",11",
        "1e",
        "\\[",
        "answer: ",
        "no, ",
        "<|",
        "<think>",
    ]
    texts = [piece * (size // len(piece)) for piece in pieces]
    texts += ["####" + " " * size, "Ann" + " " * size, "\\boxed{" + "{" * size, "9" * size + "/" + "8" * size]
    for text in texts:
        start = time.process_time()
        assert reward([CHATML], [answered(text)], answer=truth)[0] <= 0
        assert time.process_time() - start < size * 1e-5, text[:20]  # 10 s a megabyte; it takes under 1


@pytest.mark.parametrize(
    "row",
    [
        {"reward_model": {"ground_truth": "12", "style": "rule"}, "answer": "5"},
        {"reward_model": '{"ground_truth": 12}'},
        {"ground_truth": 12},
        {"answer": "", "Solution": "3 times 4 is \\boxed{12}.", "reward_model": "rule"},
        {"answer": "12 apples", "data_source": "my_own"},
    ],
)
def test_the_ground_truth_is_found(row):
    assert graded("gsm8k", "12", **row) == (1, 1)


def test_kk_reads_a_ground_truth_in_words_or_json():
    for truth in ("Ann is a knight, and Mary Anne is a knave.", json.dumps({"solution_text_format": ROLES})):
        assert graded("kk", answered(ROLES), CHATML, reward_model={"ground_truth": truth}) == (3, 1)


@pytest.mark.parametrize(
    ("rule", "row", "message"),
    [
        ("kk", {"label": ROLES}, r"no ground truth for the prompt 'Who\?'.*--columns"),
        ("kk", {"answer": "12"}, "needs lines like .* not '12', in the row of the prompt"),
        ("gsm8k", {"answer": "3 or 4", "data_source": "openai/gsm8k"}, "needs a number"),
    ],
)
def test_a_missing_or_unreadable_ground_truth_is_an_error(rule, row, message):
    with pytest.raises(CoachError, match=message):
        graded(rule, "12", **row)


def test_columns_must_be_lists_and_completions_texts():
    with pytest.raises(CoachError, match="needs answer as a list of 2"):
        load_reward("gsm8k")(["a", "b"], ["1", "2"], answer="12")
    with pytest.raises(CoachError, match="reads texts or messages"):
        graded("gsm8k", [1, 2], answer=1)


def test_the_data_source_picks_the_rule(caplog):
    sources = ["kk_logic", "openai/gsm8k", "lighteval/MATH", "my_sums"]
    columns = {"data_source": sources, "ground_truth": [ROLES, "7", "7", "7"]}
    given = [CHATML] * 4, [answered(ROLES), *[answered(7)] * 3]
    assert load_reward("gsm8k")(*given, **columns) == [None, 1, None, 1]
    assert load_reward("kk")(*given, **columns) == [3, None, None, None]
    assert "gives no score to such rows of the data_source my_sums" in caplog.text
    prompts = [Prompt((1,), "", {"data_source": source}) for source in sources]
    assert rules_for(prompts[:3]) == ["kk", "gsm8k", "math"]
    assert rules_for([Prompt((1,), "")]) == []
    with pytest.raises(CoachError, match="no rule is known for the data_source 'my_sums'"):
        rules_for(prompts)


def test_math_compares_expressions():
    pytest.importorskip("math_verify")
    for completion, truth, level in [
        ("So \\boxed{0.5}.", "\\frac{1}{2}", 1),
        ("It is $\\sqrt{8}$", "First $x=1$, and so $\\boxed{2\\sqrt{2}}$.", 1),
        ("#### 1,000\nin 2 steps", "10*100\n#### 1000", 1),
        ("\\boxed{4}", ["3", "$4$"], 1),
        ("{" * 2**20 + "\\boxed{3}", 3, 1),
        ("\\boxed{3}, no, \\boxed{\\frac{1}{3}}", 3, 2),
        ("#### 2. Money\nShe makes $18$.", 18, 1),
        ("\\boxed{0.00001}", 1e-05, 1),
        ("\\boxed{70\\,000}", 70000, 1),
        ("\\boxed{\\begin{pmatrix}1\\\\2\\end{pmatrix}}", "\\begin{pmatrix}1\\\\(2)\\end{pmatrix}", 1),
        ("No idea.", 3, 3),
    ]:
        assert graded("math", completion, answer=truth) == (level == 1, level), completion[-40:]
    with ThreadPoolExecutor() as pool, pytest.raises(CoachError, match="only in the main thread"):
        pool.submit(graded, "math", "1", answer=1).result()


def test_math_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(CoachError, match="pip install math-verify"):
        load_reward("math")
