"""The results file, which is whole at any moment, and the table at the end."""

import json
import time
from collections import Counter

NO_GPU = "NO GPU RUN: tiny sizes on the CPU, which check this command and say nothing about a GPU"
GOOD = ("passed", "skipped")
FAILURES_SHOWN = 20


class Results:
    """A file from the same machine and commit keeps its other checks, so that parts can be run one at a time."""

    def __init__(self, path, gpu):
        self.path, self.machine, self.checks = path, {}, {}
        self._label, self._own, self._written = "GPU run" if gpu else NO_GPU, [], None
        self._stored = _read(path) if path.exists() else None

    def open(self, machine, options):
        """Start writing. Other results move aside, to the first free number."""
        self.machine, self._options, stored = machine, options, self._stored
        if stored and (stored["run"], stored["machine"]) == (self._label, machine):
            self.checks = stored["checks"] | self.checks
        elif stored:
            names = (self.path.with_suffix(f".{number}.json") for number in range(1, 10**6))
            print(f"Other results moved to {self.path.rename(next(name for name in names if not name.exists()))}")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.write()

    def expect(self, part, checks):
        for check in checks:
            self.checks[check.name] = {"part": part, "status": "waiting", "seconds": 0, "figures": {}}
            self._own += [check.name] * (check.name not in self._own)

    def end(self, check, status, error, seconds=0):
        entry = self.checks[check.name]
        entry |= {"status": status, "seconds": round(seconds, 1), "ended": time.strftime("%Y-%m-%d %H:%M:%S")}
        entry |= {"reason" if status == "skipped" else "error": error.strip()} if error else {}
        entry |= self._options if self.machine else {}
        if status != "skipped" and not (check.on_cpu and status == "passed"):
            print(f"{status:9} {seconds:5.1f} s  {check.name}", flush=True)
        self.write()

    def figures(self):
        return {name: entry["figures"] for name, entry in self.checks.items()}

    def write(self):
        text = json.dumps({"run": self._label, "machine": self.machine, "checks": self.checks}, indent=1)
        if self.machine and text != self._written:
            (staged := self.path.with_name(f"{self.path.name}.partial")).write_text(text + "\n")
            staged.replace(self.path)
            self._written = text

    @property
    def failed(self):
        """The checks of this call that neither passed nor were skipped."""
        return [name for name in self._own if self.checks[name]["status"] not in GOOD]

    def table(self, timed):
        """Counts by group, the figures of the checks named in `timed`, and the last line of each error."""
        own, groups = {name: self.checks[name] for name in self._own}, {}
        for name, entry in own.items():
            groups.setdefault(name.partition("/")[0], Counter())[entry["status"]] += 1
        lines = ["", self._label, ""]
        lines += [f"{name:15}" + ", ".join(f"{n} {status}" for status, n in of.items()) for name, of in groups.items()]
        for name in timed:
            numbers = {key: value for key, value in own[name]["figures"].items() if isinstance(value, int | float)}
            lines += ["", name, *(f"  {key:34}{value:>10g}" for key, value in numbers.items())] if numbers else []
        notes = Counter(f"skipped: {entry['reason']}" for entry in own.values() if "reason" in entry)
        notes += Counter(f"warning: {text}" for entry in own.values() for text in entry.get("warnings", ()))
        lines += ["", *(f"{count} x {text[:200]}" for text, count in notes.most_common(12))]
        for name in self.failed[:FAILURES_SHOWN]:
            lines.append(f"{own[name]['status'].upper()} {name}: {_last_line(own[name].get('error', ''))[:240]}")
        return "\n".join([*lines, "", f"{len(self.failed)} of {len(own)} checks failed. All results: {self.path}"])


def _last_line(error):
    """The exception's own line, since torch and coach add notes after it."""
    lines = error.splitlines() or [""]
    return next((line for line in reversed(lines) if line.partition(":")[0].endswith("Error")), lines[-1])


def _read(path):
    try:
        stored = json.loads(path.read_text())
        return {key: stored[key] for key in ("run", "machine", "checks")}
    except (OSError, ValueError, KeyError, TypeError):
        raise SystemExit(f"{path} exists and is no results file: give --results another path") from None
