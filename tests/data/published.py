"""The chat templates that TRL ships, each on a tiny tokenizer with its control tokens, and conversations to try."""

import json
import re
from copy import deepcopy
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken

from tests.data.helpers import chat_tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted({path.read_text(): path.stem for path in sorted(FOLDER.glob("*.jinja"), reverse=True)}.values())

_SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?assistant>|</?user>|</s>"
)
_TAGS = re.compile(r"</?(?:think|tool_call|tool_response|function_calls|arg_key|arg_value)>")


@cache
def published(name, all_special=False):
    """Shared between tests. Some tokenizers count tags such as <think> among their special tokens."""
    tokenizer, source = deepcopy(chat_tokenizer(None)), (FOLDER / f"{name}.jinja").read_text()
    text = source + ("<|user|><|assistant|><|system|>" if name.startswith("phi") else "")
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    for pattern, special in ((_SPECIAL, True), (_TAGS, all_special)):
        found = sorted(set(pattern.findall(text)))
        tokenizer.add_tokens([AddedToken(one, special=special, normalized=False) for one in found], special)
    tokenizer.chat_template = source
    return tokenizer


PROPERTIES = {"port": {"type": "string", "description": "Port."}, "days": {"type": "integer", "description": "Days."}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "Time of high tide.",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["port"]},
        },
    }
]


def user(text):
    return {"role": "user", "content": text}


def reply(text, thought=None):
    return {"role": "assistant", "content": text} | ({"reasoning_content": thought} if thought else {})


def calls(*ports, text="", thought=None):
    made = [
        {
            "type": "function",
            "id": f"id{port:_<7}",
            "function": {"name": "tide", "arguments": {"days": 2, "port": port}},
        }
        for port in ports
    ]
    return reply(text, thought) | {"tool_calls": made}


def result(port, text):
    return {"role": "tool", "name": "tide", "tool_call_id": f"id{port:_<7}", "content": text}


SYSTEM, LATE = ({"role": "system", "content": text} for text in ("Be a tutor.", "From here on in French."))
ASKED, ODD, EVEN = user("High tide at Hull?"), user("Is 9 odd?"), user("And 8?")
GRID = {
    "plain": [ODD, reply("Yes, it is.")],
    "several turns": [
        SYSTEM,
        ODD,
        reply("Yes, it is."),
        EVEN,
        reply("No, not 8."),
        user("Thanks."),
        reply("Any time."),
    ],
    "reasoning": [ODD, reply("Yes, it is.", "One is left over."), EVEN, reply("No, not 8.", "Four twos.")],
    "one call": [ASKED, calls("Whitby")],
    "parallel calls": [
        *(ASKED, calls("Whitby", "Dover"), result("Whitby", "06:40"), result("Dover", "07:15")),
        reply("Before eight."),
    ],
    "a call and an answer": [ASKED, calls("Whitby"), result("Whitby", "06:40"), reply("Before eight.")],
    "a call with text": [ASKED, calls("Whitby", text="Let me see."), result("Whitby", "06:40"), reply("Before eight.")],
    "a call with reasoning": [
        *(ASKED, calls("Whitby", thought="Need the table."), result("Whitby", "06:40")),
        *(reply("Before eight.", "The table gave a time."), user("Thanks."), reply("Any time.")),
    ],
    "a late system message": [ODD, reply("Yes, it is."), LATE, EVEN, reply("Non.")],
}


def tools_of(messages):
    return TOOLS if any("tool_calls" in message for message in messages) else []


def rendered(tokenizer, messages, tools, **options):
    """`apply_chat_template` on the first form of the messages that it takes and does not lose the question of."""
    for parts, dumped in ((False, False), (False, True), (True, False)):
        given = deepcopy(messages)
        for message in given:
            if "reasoning_content" in message:  # transformers 5.17 does not yet give it this second name
                message["thinking"] = message["reasoning_content"]
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", ()) if dumped else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        try:
            text = tokenizer.apply_chat_template(given, tools=tools or None, tokenize=False, **options)
        except Exception:
            continue
        if next(one for one in messages if one["role"] == "user")["content"] in text:
            return text
    return None
