"""Finding the final answer in the assistant's turn, which may begin in the prompt."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from coach.rewards.base import Content

BOX = "\\boxed{"

_CHATML_TURN = "<|im_start|>assistant"

# A rule may be called on bare text, with no template to learn the marks of reasoning from.
_OPENS = (
    r"<(?:seed:)?(?:think|thinking|thought|reasoning)>|\[THINK\]|◁think▷|<\|channel>|<\|content_thinking\|>"
    r"|<\|channel\|>(?:analysis|commentary)|<\|begin_of_thought\|>|<\|START_THINKING\|>"
)
_CLOSES = (
    r"</(?:seed:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]|◁/think▷|<channel\|>|<\|content_text\|>"
    r"|<\|channel\|>final|<\|end_of_thought\|>|<\|END_THINKING\|>"
)
_THOUGHT_MARK = re.compile(f"(?P<opens>{_OPENS})|{_CLOSES}")
_OPENED_AT_END = re.compile(rf"(?:{_OPENS})(?:thought|<\|message\|>)?\s*+(?:(?:{_CLOSES})\s*+)?\Z")
_OPENED_BY_ASSISTANT = re.compile(rf"(?i:assistant)[^\w<]{{0,9}}+({_OPENS})")
_CONTROL = re.compile(r"<[|｜][^<>\s]{1,40}>|<[^<>\s]{1,40}\|>")  # noqa: RUF001 (DeepSeek's bar)

# Every repeat is possessive or bounded, so that no input makes a search go back over the text.
_RETRACTION = re.compile(
    r"(?:^|(?<=[.!?}\n]))[ *]{0,4}+(?:"
    r"(?:(?:wait|no|hmm|oops|oh|but|actually|sorry)\b[ ,.!-]{0,4}+){0,3}"
    r"(?:(?:that|this)(?:'s| is| was) (?:wrong|incorrect|a mistake|not (?:right|correct))|scratch that"
    r"|I(?:'ve| have)? made (?:a mistake|an error)|let me (?:redo|recompute|recalculate|try again|start over)"
    r"|I mis(?:read|calculated|counted|understood)|correction(?=\**:)"
    r"|I (?:give up|(?:do not|don't) know|(?:cannot|can't) (?:solve|answer)))"
    r"|no[,.] (?:wait|wrong)|wait[,.]? no|actually,? it(?:'s| is)(?= [-$\\\d]))\b",
    re.IGNORECASE,
)
_STATEMENT = re.compile(
    r"(?P<supposed>\b(?:if|whether|suppose|assume|maybe|perhaps) (?:that )?"
    r"|\b(?:check|verify|confirm)(?:ing)? (?:the|my|our|this) (?:final )?)?"
    r"(?:\b(?:the|my|our|final|correct) answer(?: to [\w ]{1,30}?)? (?:is|should be|must be)\b|\banswer[*\"]*+ ?[:=])"
    r"[\s*:\"]*+(?:(?:about|approximately|exactly|therefore|thus),? )?",
    re.IGNORECASE,
)
_HASHES = re.compile(r"(?<!#)#{4,}+[\s*:]*+")
_HEADING = re.compile(r"\d++\*{0,2}[.):]\*{0,2} \S")
_STARTS_AS_MATHS = re.compile(r"[-+\N{MINUS SIGN}(]?\.?[\d$€£\\½¼¾]")
_DISPLAYED = re.compile(r"\\\[(?:[^\\]|\\[^][])*+\\\]|\$\$[^$]*+\$\$")
_CLAUSE_END = re.compile(
    r'(?<!\\)[.;!](?:\s|$)|[\n"]|,? (?:because|since|as|which|so|but)\b| \((?=[a-z]{2})|</answer>'
    r"|(?<=[\d*]) \((?=[\d$])"
)
_BETWEEN_BOXES = re.compile(r"(?:[ $,]|\\[() ]|\\quad|and|or|\\text\{ ?(?:and|or) ?\}){1,12}+")
_WORD = re.compile(
    r"\b(?!(?:sqrt|sin|cos|tan|log|exp)\b)[a-zA-Z]{3}|\b(?i:is|it|so|we|to)[ ,]|^\w: "
    r"|[^\W\d_a-zA-Z\u00b2-\u00be\u0370-\u03ff]{2}"  # another script than Latin or Greek
)
_ASIDE = re.compile(r"[\W_]{0,4}+(?:note|check|verification|explanation)\**:", re.IGNORECASE)
_DENIED_OR_TAG = re.compile(r"\bnot \$?-?\d[\d.,/]*+\$?|</?[a-zA-Z_]{3,20}>")
_COURTESY = re.compile(
    r"\b(?:hope|let me know|feel free|thanks?|correct|done|(?:that|this)(?:'s| is) (?:the|my))\b", re.IGNORECASE
)
_PREFILLED = re.compile(r"(?:\\boxed\{|####|<answer>|(?i:answer(?: is)?:?))[\s$]*+\Z")


class Answer(NamedTuple):
    """The part of a reply that states its final answer."""

    text: str
    form: Literal["box", "statement", "line"]
    """`box` for the content of a box or of answer tags, `statement` for what follows #### or words such as "the answer
    is", and `line` for the last line of a reply that has neither."""


def reply_text(completion: Content) -> str | None:
    """A text, or the assistant's last among messages. None if `completion` is neither, as ids are."""
    if isinstance(completion, str):
        return completion
    messages = [completion] if isinstance(completion, Mapping) else completion
    if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
        return None
    replies = [message for message in messages if message.get("role", "assistant") == "assistant"]
    return _content(replies[-1]) if replies else ""


def last_message(content: Content) -> Mapping[str, Any]:
    """The last of some messages, and an empty one for a text or ids."""
    last = content if isinstance(content, Mapping | str | None) or not len(content) else content[-1]
    return last if isinstance(last, Mapping) else {}


def prefill_of(prompt: Content, rendered: str = "") -> str:
    """What `prompt` has of the assistant's turn already, such as an open <think>. `rendered` is its text, if known."""
    last = last_message(prompt)
    begun = _content(last) if last.get("role") == "assistant" else ""
    if text := _prefill_in(rendered) or _prefill_in(prompt if isinstance(prompt, str) else ""):
        return text
    if begun:  # the template may have opened a thought before it
        return _prefill_in(rendered.rstrip().removesuffix(begun.strip())) + begun
    return _open_chatml(_content(last))


def final_answer(prefill: str, response: str) -> Answer | None:
    """What the response settles on: after its reasoning, and after anything that it takes back."""
    marks = list(_THOUGHT_MARK.finditer(prefill + response))
    if marks and marks[-1]["opens"]:
        return None
    prefilled = _PREFILLED.search(prefill)
    start = max(marks[-1].end() if marks else 0, prefilled.start() if prefilled else len(prefill))
    text = _CONTROL.sub("", (prefill + response)[start:])
    text = text[max((match.end() for match in _RETRACTION.finditer(text)), default=0) :]
    return marked_answer(text) or Answer(_last_line(_normalised(text)), "line")


def marked_answer(text: str) -> Answer | None:
    """The last of a box, answer tags, #### and a statement in words."""
    text = _normalised(text)
    if "<answer>" in text:
        inside, _, after = text.rpartition("<answer>")[2].partition("</answer>")
        if inside := inside.strip():
            return marked_answer(after) or marked_answer(inside) or Answer(inside, "box")
    boxed, end = _last_boxes(text)
    last_line = text.rfind("\n")
    starts = [match.end() for match in _HASHES.finditer(text, end)]
    starts += [match.end() for match in _STATEMENT.finditer(text, end) if not match["supposed"]]
    for start in sorted(starts, reverse=True)[:20]:
        closed = _CLAUSE_END.search(text, start + 1)
        clause = text[start : closed.start() if closed else None].strip("*, ")
        # With more lines below, "#### 2. Add them up" is a heading, and "Answer: 3 + 4 = 7" the start of the work.
        goes_on = start <= last_line and (_HEADING.match(text, start) or re.match(r"[^=\d]*+\d[^=]*+=", clause))
        if not goes_on and (_STARTS_AS_MATHS.match(clause) or (start > last_line and is_formula(clause) and not end)):
            return Answer(clause, "statement")
    return Answer(boxed, "box") if boxed.strip() else None


def is_formula(text: str) -> bool:
    """Whether `text` has no word outside LaTeX's commands."""
    bare = re.sub(r"\\(?:text|mathrm|mbox|begin|end)\w*+\{[^{}]*+\}|\\[a-zA-Z]++", " ", text)
    return bool(text.strip()) and not _WORD.search(bare)


def _normalised(text: str) -> str:
    """With one spelling of a box, and each displayed formula on one line."""
    text = re.sub(r"\\(?:boxed|fbox) ?\{", lambda _: BOX, text).replace(BOX + "}", "").rstrip()
    return _DISPLAYED.sub(lambda formula: formula[0].replace("\n", " "), text)


def _last_boxes(text: str) -> tuple[str, int]:
    """What the last box holds and where it ends. Boxes with only a comma, "and" or "or" between them are one list."""
    boxed, end = _last_box(text)
    listed = [boxed]
    while end and len(listed) < 20:
        text = text[: text.rindex(BOX)]
        boxed, closed = _last_box(text)
        if not closed or not _BETWEEN_BOXES.fullmatch(text, closed):
            break
        listed.insert(0, boxed)
    return ", ".join(dict.fromkeys(listed)), end


def _last_box(text: str) -> tuple[str, int]:
    """What the last box holds and where it ends, if it is closed."""
    start, depth = text.rfind(BOX) + len(BOX), 1
    for brace in re.compile(r"\\.|[{}]").finditer(text if BOX in text else "", start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()], brace.end()
    return "", 0


def _last_line(text: str) -> str:
    """The last line that is no afterthought, or the result that it sets in bold, without the numbers that it denies."""
    lines = [line.strip() for line in _DENIED_OR_TAG.sub("", text).splitlines() if line.strip()] or [""]
    line = next((line for line in reversed(lines) if not _is_afterthought(line)), lines[0])
    parts = line.split("**")
    for index in reversed(range(1, len(parts) - 1, 2)):
        bold, after = parts[index], parts[index + 1]
        # "**Step 2:**" is a label, and 2**3 a power.
        if re.search(r"\d", bold) and not re.search(r":\s*$|^Step", bold) and not re.match(r"[:\w(]", after):
            return line if "=" in "".join(parts[index + 1 :]) else bold
    return line


def _is_afterthought(line: str) -> bool:
    """A note, a check, a closing courtesy, or a line of Markdown's marks."""
    return bool(
        _ASIDE.match(line) or not line.strip("`*-_#") or (_COURTESY.search(line) and not re.search(r"\d", line))
    )


def _prefill_in(text: str) -> str:
    if turn := _open_chatml(text):
        return turn
    if at_end := _OPENED_AT_END.search(text):
        return at_end[0]
    turns = [match.start(1) for match in _OPENED_BY_ASSISTANT.finditer(text)]
    turn = text[turns[-1] :] if turns else ""
    return "" if re.search(_CLOSES, turn) or _CONTROL.search(turn, 1) else turn  # or it may be an earlier turn's


def _open_chatml(text: str) -> str:
    _, mark, turn = text.rpartition(_CHATML_TURN)
    return turn.lstrip() if mark and "<|im_" not in turn else ""


def _content(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
    return f"<think>{thought}</think>{text}" if (thought := message.get("reasoning_content")) else text
