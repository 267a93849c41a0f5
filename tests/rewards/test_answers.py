"""What counts as the final answer, and which numbers are equal."""

import json
from pathlib import Path

import pytest

from coach import CoachError
from coach.config.rollouts import ScoringConfig
from coach.data import Prompt
from coach.rewards import load_reward, maths
from coach.rewards.reward_set import check_rows
from coach.rollouts.statistics import summarise
from tests.rewards.test_rules import CHATML, KK_ROW, ROLES, answered, graded
from tests.rewards.test_scoring import respond

both_rules = pytest.mark.parametrize("rule", ["gsm8k", "math"])


def wrongly_graded(rule, cases, prompt="Who?"):
    """The cases, each a completion, a ground truth and a score, that get another score."""
    return [case for case in cases if graded(rule, case[0], prompt, answer=case[1])[0] != case[2]]


@both_rules
@pytest.mark.parametrize("name", ["answer-inside-thought", "minerva-e-notation", "tiny-numbers"])
def test_reported_cases(rule, name):
    rows = map(json.loads, (Path(__file__).parent / f"cases/{name}.jsonl").read_text().splitlines())
    cases = [(row["completion"], row["answer"], row["want"]) for row in rows]
    assert not wrongly_graded(rule, [case for case in cases if rule == "math" or "frac" not in case[1]])


@both_rules
def test_the_final_answer_counts_in_each_usual_form_and_abandoned_work_does_not(rule):
    forms = [
        "Try \\boxed{OLD}. The answer is NEW.",
        "#### OLD looks off. So it is \\boxed{NEW}.",
        "\\boxed{OLD}\n#### NEW",
        "\\boxed{OLD} <answer> NEW </answer> in OLD steps",
        "<answer>OLD</answer><answer>The answer is $NEW$</answer>",
        "<answer>\\boxed{NEW}</answer>",
        "The answer is NEW, since OLD is too far.",
        "**Final answer:** NEW\nI tried OLD too.",
        "Answer: 3 + 4 = OLD\nSo she has NEW eggs.",
        "The final answer is 3 * 4 = NEW",
        "\\boxed{NEW}\nThe answer is correct, unlike OLD.",
        "\\boxed{NEW}. Wait, let me verify: it is not OLD.",
        "\\boxed{NEW}. Some say OLD, but that is wrong.",
        "\\boxed{OLD}. Wait, that's wrong. She has NEW eggs.",
        "First OLD.\nShe has NEW eggs.\n\nI hope this helps!",
        "First OLD, so\n\\[\nNEW\n\\]",
        "First OLD. The answer is:\n\n$$\nNEW\n$$\nIt took a while.",
        "The answer is NEW eggs in OLD days",
        "If the answer is OLD, nothing adds up.\nSo she has NEW eggs.",
        "\\boxed {NEW} and not OLD",
        "So she runs **NEW meters** in OLD days.",
        "**Step OLD:** she has NEW eggs.",
        "She has **OLD** - 3 = NEW eggs.",
        "First OLD.\n### Final Answer\n**NEW**",
        "She has NEW eggs, not OLD.",
        "She has NEW eggs.\n\n*Note:* it would be OLD without the cake.",
        "\\boxed{NEW}\nLet's verify our answer: OLD - 3 fits.",
        "\\boxed{NEW}\nIt is in \\boxed{} as asked, unlike OLD.",
        "\\boxed{OLD}\nWait, I misread the problem.\nShe has NEW eggs.",
        "\\boxed{OLD}\n**Correction:** she has NEW eggs.",
        "The answer is NEW (OLD - 3).",
        '{"answer": "NEW", "steps": OLD}',
        '{"answer": NEW, "steps": OLD}',
        "<SOLUTION>\nNEW\n</SOLUTION>",
        "First OLD.\nSo NEW.",
        "First OLD.\nA: NEW",
        "First OLD.\n所以答案是 NEW",
        "\\boxed{OLD - 3 = NEW}",
        "<thinking>\\boxed{OLD}</thinking>NEW",
        "[THINK]\\boxed{OLD}[/THINK]NEW",
        "<|channel>thought\n\\boxed{OLD}<channel|>NEW<turn|>",
        "<|channel|>analysis<|message|>\\boxed{OLD}<|end|><|start|>assistant<|channel|>final<|message|>NEW<|return|>",
    ]
    texts = [form.replace("OLD", "15").replace("NEW", "12") for form in forms]
    assert not wrongly_graded(rule, [(text, truth, truth == 12) for text in texts for truth in (12, 15)])
    unanswered = [
        "<think>a</think> \\boxed{12} <think>or",
        "<think>\\boxed{12}</think>",
        "[THINK]\\boxed{12}",
        "<|channel|>analysis<|message|>\\boxed{12}",
        "She starts with 12 eggs.\nThe rest is beyond me.",
        "\\boxed{12}. No, wrong.",
        "The answer is 12 or 15.",
        "The answer is not 12.",
        "It is $\\boxed{15}$, $\\boxed{12}$.",
        "It is $\\boxed{15}$ or $\\boxed{12}$.",
        *(f"\\boxed{{{other}}}" for other in ("15, 12", "3 + 12", "2^{12}", "\\sqrt{12}", "12\\pi")),
        [{"role": "assistant", "content": "", "reasoning_content": "\\boxed{12}"}],
        [{"role": "assistant", "content": "I check 12", "tool_calls": [{}]}],
    ]
    assert not wrongly_graded(rule, [(text, 12, 0) for text in unanswered])


@both_rules
@pytest.mark.parametrize(
    "prompt",
    [
        CHATML,
        "User: Who?\nAssistant: <think>\nLet me see.",
        "[INST]Who?[/INST][THINK]",
        [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "<think>So"}],
    ],
)
def test_a_thought_that_the_prompt_opened_must_close(rule, prompt):
    assert not wrongly_graded(rule, [("\\boxed{12}", 12, 0), ("\\boxed{15}</think>12", 12, 1)], prompt)


@both_rules
def test_a_prefilled_box_is_completed_and_the_rest_of_a_prefill_is_no_answer(rule):
    start = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Not 15 but \\boxed{"}]
    assert not wrongly_graded(rule, [("12} in 3 steps", 12, 1), ("}", 15, 0)], start)


def test_kk_gives_a_response_that_was_cut_off_its_worst_score():
    assert graded("kk", answered(ROLES), CHATML, completion_finished=False, **KK_ROW) == (-3, 4)


@both_rules
def test_numbers_are_equal_in_any_notation_and_unequal_at_any_magnitude(rule):
    equal = [
        ["2500000000", "2.5e9", "2.5E+09", "2.5 \\times 10^{9}", "25 * 10^8", "2.5×10⁹", "2.5 billion"],  # noqa: RUF001
        [2.5e9, "2,500,000,000", "2\\,500\\,000\\,000", "2{,}500{,}000{,}000", "2 500 000 000"],
        ["-3.2e-19", "-32 \\cdot 10^{-20}", "-0.00000000000000000032"],
        ["2.5", "5/2", "\\frac52", "2\\frac{1}{2}", "2½", "2.50"],
        ["1e-400", "10^{-400}"],
        ["-0.5", "- \\frac{1}{2}", "\N{EN DASH}0.5"],
    ]
    cases = [(f"\\boxed{{{other}}}", first, 1) for first, *others in equal for other in others]
    cases += [(f"\\boxed{{{first}}}", other, 1) for first, *others in equal for other in others]
    cases += [("So it is 2.5e9 in all.", 2.5e9, 1), ("The answer is 2.5 x 10^9 atoms.", 2.5e9, 1)]
    unequal = [
        ("2.5e18", "2500000000000000001"),
        ("1e-400", "2e-400"),
        ("3.2e-19", "3.2001e-19"),
        ("1000000.5", "1000000"),
        ("2e3", "3"),
        ("2e3", "6"),
        ("-2e3", "2e3"),
        ("0.0000001", "0"),
    ]
    cases += [(f"\\boxed{{{one}}}", other, 0) for pair in unequal for one, other in (pair, pair[::-1])]
    assert not wrongly_graded(rule, cases)


def test_math_compares_the_numbers_inside_expressions_likewise():
    cases = [
        ("0.333333", "\\frac13", 1),
        ("0.33", "\\frac13", 0),
        ("1.414214", "\\sqrt2", 1),
        ("\\frac{1}{\\sqrt2 - 1}", "1 + \\sqrt2", 1),
        ("10^{-30}\\pi", "2 \\cdot 10^{-30}\\pi", 0),
        ("10^{300}\\pi + 1", "10^{300}\\pi", 0),
        ("(1, 2e-9)", "(1, 0.000000002)", 1),
        ("(1, 2e-9)", "(1, 3e-9)", 0),
        ("x = 2e-9", "x = 3e-9", 0),
        ("x = 2e-9", "0.000000002", 1),
        ("\\frac{2e3}{4}", "500", 1),
        ("x^2\\times10^3", "1000x^2", 1),
        ("2\\cdot10^{3n}", "10^{3n} + 10^{3n}", 1),
        ("0.5x", "\\frac{x}{2}", 1),
        ("-1 + 2e", "2e-1", 1),
        ("0.2", "2e-1", 1),
        ("50\\%", "0.5", 1),
        ("50\\%", "50", 1),
        ("50\\%", "5", 0),
        ("\\text{Tuesday}", "Tuesday", 1),
        ("\\infty", "\\infty", 1),
    ]
    cases = [(f"\\boxed{{{answer}}}", *rest) for answer, *rest in cases]
    cases += [("The answer is x^2 + 1.", "1 + x^2", 1), ("<answer>\\sqrt{8}</answer>", "2\\sqrt2", 1)]
    cases += [("The answer is $1$, $2$ and $3$.", "3, 2, 1", 1), ("The answer is $x = 2$.\nDone.", "2", 1)]
    cases += [
        ("The roots are \\(\\boxed{1}\\) and \\(\\boxed{2}\\).", "2, 1", 1),
        ("The answer is 2√3.", "\\sqrt{12}", 1),
    ]
    assert not wrongly_graded("math", cases)


def test_an_answer_that_is_too_costly_to_check_scores_0_and_is_counted(tokenizer, monkeypatch, caplog):
    graded("math", "\\boxed{2^2}", answer=1)  # the parser's first call is slow
    monkeypatch.setattr(maths, "SECONDS", 1)
    samples = respond(tokenizer, ["math"], [{"prompt": "a", "answer": 1}], ["\\boxed{9^{9^{9^{9}}}}", "\\boxed{1}"])
    assert [(one.score, one.failed) for one in samples] == [(0, False), (1, False)]
    assert summarise(samples)["checker_timeouts"] == 1
    assert "1 of 2 answers were too costly" in caplog.text


@both_rules
def test_an_answer_nested_5000_deep_is_refused_in_one_line(rule):
    listed, keyed = "1", "1"
    for _ in range(5000):
        listed, keyed = [listed], {"answer": keyed}
    for truth in (listed, keyed, '{"answer": ' * 5000 + "1" + "}" * 5000, "{" * 5000 + "1" + "}" * 5000):
        with pytest.raises(CoachError, match=r"^[^\n]*is nested over 100 deep$"):
            check_rows([load_reward(rule)], {"data": [Prompt((1,), "Who?", {"answer": truth})]}, ScoringConfig())
    assert graded(rule, "\\boxed{" + "{" * 5000 + "2" + "}" * 5001, answer=1)[0] == 0
