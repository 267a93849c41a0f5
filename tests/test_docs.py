"""The manual's links lead somewhere, and its code runs. tests/manual.py says how."""

import re
import subprocess
import sys

from tests import manual
from tests.manual import BLOCK, ROOT

PAGES = manual.pages(ROOT)


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_somewhere():
    broken = [
        (page.name, target.name, anchor)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} - {target for target, _ in links(PAGES[0])} == set()


def test_the_manuals_code_runs():
    # In a process of its own, since commands set up process groups, warnings and signal handlers.
    result = subprocess.run([sys.executable, "-m", "tests.manual"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_failures_and_skipped_commands_are_reported(tmp_path, monkeypatch, capsys):
    blocks = [
        "```python\nanswer = 42\n```",
        "```python\nassert answer == 41\n```",
        "```sh\ncoach sft --pretrain none \\\n    --data 'no such.jsonl'  # it's missing\nmake demo\n```",
        "<!-- not run: too large -->\n```sh\ntorchrun --nproc_per_node 8 -m coach sft --pretrain a --data b\n"
        "coach sft --pretrain a --data b --no_such_flag 1\n```",
    ]
    page = tmp_path / "page.md"
    page.write_text("\n\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    assert manual.run_page(page, tmp_path) == 3
    outcomes = re.findall(r"^(\w+) .* page.md:(\d+)", capsys.readouterr().out, re.MULTILINE)
    assert [" ".join(outcome) for outcome in outcomes] == [
        *("ok 2", "FAILED 6", "FAILED 10", "skipped 12", "skipped 17", "FAILED 18")
    ]
