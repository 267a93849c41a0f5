"""Runs the code in the README and in docs/ on tiny models: `python -m tests.manual [ROOT [FOLDER]]`.

ROOT holds README.md, docs/ and examples/, and is by default this checkout. All pages run in this process and in one
folder, in the order in which the README's manual lists them. FOLDER may be given to supply files or to keep the runs.

- The Python blocks of a page share their variables.
- In shell blocks, `coach`, `python examples/...`, `tw-make` and `torchrun` lines run, the last as one process. Others,
  such as `pip` and `make`, are skipped.
- A block whose first line is a comment with a file name, such as `# stop.yaml`, is also saved under that name.
- A block below `<!-- not run: REASON -->` is only parsed: its Python is compiled, and its flags are checked.

The text of the pages is never rewritten. Hub names are folders here, and LIMITS cuts the settings that cost time.
"""

import io
import math
import os
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import yaml

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(?:<!-- not run: (.+?) -->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")

HUB_MODELS = {
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "llama",
    "distilbert/distilgpt2": "gpt2",
    "openai-community/gpt2": "gpt2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classifier",
}
# A setting that is higher is lowered to these.
LIMITS = {
    "max_steps": 10,
    "epochs": 1,
    "warmup_steps": 1,
    "max_new_tokens": 8,
    "sft_epochs": 1,
    "sft_eval_epochs": 1,
    "rounds": 1,
}
# Runs that sample cost far more. They get these limits also for settings that they leave open.
ONLINE_LIMITS = {"max_new_tokens": 8, "max_steps": 1, "batch_size": 4}
EPISODE_LIMITS = {"max_turns": 2}
AGENT_LIMITS = {"max_new_tokens": 8, "max_rows": 4, "eval_tasks": 2, "explore_trajectories": 2}
SCRIPT_LIMITS = {"--steps": 1, "--num_episodes": 1, "--train": 40, "--test": 8}
# A random model solves no task, so a run that is graded on one goes through all its steps and then ends with this.
NOTHING_LEARNED = "no step had a gradient"


class Step(NamedTuple):
    """A Python block, or one line of a shell block."""

    page: Path
    line: int
    language: str
    code: str
    reason_not_to_run: str | None


def pages(root):
    """The README, then the pages in the order in which its manual links to them, then any others."""
    manual = (root / "README.md").read_text(encoding="utf-8").partition("## Manual")[2]
    listed = [root / path for path in re.findall(r"\]\((docs/[^)#]+\.md)", manual)]
    return [root / "README.md", *filter(Path.exists, dict.fromkeys([*listed, *sorted(root.glob("docs/**/*.md"))]))]


def steps(page):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        reason, language, code = block.groups()
        first_line = text.count("\n", 0, block.start(3)) + 1
        if language not in ("sh", "console"):
            if language == "python" or FILE_NAME.match(code):
                yield Step(page, first_line, language, code, reason)
            continue
        # A command goes on after a backslash, and within quotes.
        prompt = r"\$ " if language == "console" else ""
        for command in re.finditer(rf"^{prompt}((?:#.*|'[^']*'|\\\n|.)+)", code, re.MULTILINE):
            line = first_line + code.count("\n", 0, command.start())
            yield Step(page, line, "sh", command[1].replace("\\\n", ""), reason)


def write_hub_models():
    from transformers import AutoModelForSequenceClassification

    from tests.tiny import EOS, tiny_config, tiny_folder, tiny_tokenizer

    for seed, (name, family) in enumerate(HUB_MODELS.items()):
        if family == "classifier":
            config = tiny_config("gpt2", id2label={0: "NEGATIVE", 1: "POSITIVE"}, pad_token_id=EOS)
            AutoModelForSequenceClassification.from_config(config).save_pretrained(name)
            tiny_tokenizer().save_pretrained(name)
        else:
            # bitsandbytes quantises in blocks of 64.
            sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16} if family == "llama" else {}
            tiny_folder(name, family, seed, max_position_embeddings=2048, **sizes)


def call(function, *arguments):
    """Call a script's or a command's main function, for which exiting with 0 is a success."""
    try:
        function(*arguments)
    except SystemExit as stop:
        if stop.code:
            raise


def settings_of(arguments):
    """The settings that `coach ARGUMENTS` would run with."""
    from coach.cli.main import main

    with redirect_stdout(io.StringIO()) as printed:
        call(main, [*arguments, "--print_config"])
    return yaml.safe_load(printed.getvalue())


def cuts(settings):
    """The settings that are over their limits, with those limits."""
    limits = {name: limit for name, limit in LIMITS.items() if settings.get(name)}
    if "rounds" in settings:
        limits |= AGENT_LIMITS
    elif "ppo_epochs" in settings:
        limits |= ONLINE_LIMITS | (EPISODE_LIMITS if settings["env"] else {})
    return {name: limit for name, limit in limits.items() if (settings.get(name) or math.inf) > limit}


def with_cuts(name):
    """A patch under which the function or class `name` gets its keywords cut."""
    original = pkgutil.resolve_name(name)
    return mock.patch(name, lambda *arguments, **settings: original(*arguments, **settings | cuts(settings)))


def run_command(arguments, parse_only):
    from coach.cli.main import main

    if "--help" in arguments or "--print_config" in arguments:
        return call(main, arguments)
    flags = [f"--{name}={limit}" for name, limit in cuts(settings_of(arguments)).items()]
    return None if parse_only else call(main, [*arguments, *flags])


def run_script(path, arguments):
    source = Path(path).read_text(encoding="utf-8")
    flags = [f"{flag}={limit}" for flag, limit in SCRIPT_LIMITS.items() if f'"{flag}"' in source]
    with mock.patch("sys.argv", [path, *arguments, *flags]), mock.patch("sys.path", ["examples", *sys.path]):
        call(partial(runpy.run_path, path, run_name="__main__"))


def run_shell(step):
    """Run one command, or give the reason for skipping it."""
    code = re.sub(r"^(?:\.venv/bin/)?(?:torchrun(?: --\S+ \S+)*|python) ", "python ", step.code)
    words = shlex.split(code.replace("python -m coach ", "coach "), comments=True)
    words, redirected_to = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    with redirect_stdout(io.StringIO()) as printed, mock.patch("sys.stdin", io.StringIO("Hello\n")):
        if words[:1] == ["coach"]:
            run_command(words[1:], parse_only=bool(step.reason_not_to_run))
        elif words[:1] == ["export"]:
            os.environ.update(word.split("=", 1) for word in words[1:])
        elif step.reason_not_to_run:
            pass
        elif code.startswith("python examples/"):
            run_script(words[1], words[2:])
        elif words[:1] == ["tw-make"]:
            subprocess.run([Path(sys.executable).with_name("tw-make"), *words[1:]], check=True, capture_output=True)
        else:
            return "not one of coach's commands or examples"
    if redirected_to:
        Path(redirected_to).write_text(printed.getvalue(), encoding="utf-8")
    return step.reason_not_to_run


def run_block(step, variables):
    """Save the block if it names a file and run it if it is Python, or give the reason for skipping it."""
    if file := FILE_NAME.match(step.code):
        Path(file[1]).write_text(step.code, encoding="utf-8")
    if step.language != "python":
        return None
    program = compile("\n" * (step.line - 1) + step.code, str(step.page), "exec")
    if not step.reason_not_to_run:
        with with_cuts("coach.train"), with_cuts("coach.agents.IPRConfig"):
            exec(program, variables)
    return step.reason_not_to_run


def run_page(page, root):
    """Print a line for each step, and the output of those that fail. Gives the number of failures."""
    variables, failures = {"__name__": "__main__"}, 0
    for step in steps(page):
        start, output = time.process_time(), io.StringIO()
        try:
            with redirect_stdout(output), redirect_stderr(output):
                skipped = run_shell(step) if step.language == "sh" else run_block(step, variables)
            outcome, details = ("skipped", f"    {skipped}\n") if skipped else ("ok", "")
        except (Exception, SystemExit) as error:
            ending = output.getvalue()[-1500:] + traceback.format_exc(limit=-4)
            if NOTHING_LEARNED in f"{error} {output.getvalue().rpartition('coach: error')[2]}".partition("\n")[0]:
                outcome, details = "ok", "    the tiny model earned no reward to learn from\n"
            else:
                outcome, details, failures = "FAILED", re.sub("(?m)^(?=.)", "    ", ending), failures + 1
        place, summary = f"{page.relative_to(root)}:{step.line}", step.code.splitlines()[0][:70]
        print(f"{outcome:7} {time.process_time() - start:5.1f}s {place}  {summary}\n{details}", end="", flush=True)
    return failures


def run_manual(root, folder):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", OMP_NUM_THREADS="1")
    os.environ.update(COACH_CACHE=str(folder / "cache"))
    shutil.copytree(root / "examples", folder / "examples", dirs_exist_ok=True)
    with chdir(folder):
        write_hub_models()
        return sum(run_page(page, root) for page in pages(root))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        folders = [*sys.argv[1:], *[ROOT, temporary][len(sys.argv) - 1 :]]
        failed = run_manual(*(Path(folder).resolve() for folder in folders))
    sys.exit(f"{failed} failed" if failed else 0)
