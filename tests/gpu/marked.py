"""Runs a file's tests that are marked `gpu`, as one check."""

import importlib.util
import os
import re
from collections import Counter

import pytest

from tests.gpu.plan import ROOT
from tests.gpu.worker import Skipped

_NO_OPTIONAL_PACKAGE = re.compile(r"CoachError: .* needs? \w+, which is not installed")


class Outcomes:
    """A plugin that reports each test as it ends."""

    def __init__(self, context):
        self._context, self.counts, self.errors, self.reasons = context, Counter(), {}, set()

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        name, outcome = report.nodeid.partition("::")[2] or report.nodeid, report.outcome
        if missing := _NO_OPTIONAL_PACKAGE.search(report.longreprtext):
            outcome = "skipped"
        if outcome == "skipped":
            self.reasons.add(missing[0] if missing else report.longreprtext.rpartition("Skipped: ")[2].rstrip("')"))
        elif outcome == "failed":
            self.errors[name] = report.longreprtext[-1500:]
            self._context.report(errors=self.errors)
        self.counts[outcome] += 1
        self._context.report(**self.counts)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.pytest_runtest_logreport(report)


def run(context, file):
    os.chdir(ROOT)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever else this Python has installed
    plugins = ["-p", "pytest_timeout"] if importlib.util.find_spec("pytest_timeout") else ["-o", "addopts="]
    outcomes = Outcomes(context)
    status = pytest.main([file, "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider", *plugins], [outcomes])
    assert not outcomes.errors, f"{len(outcomes.errors)} failed: {', '.join(outcomes.errors)}"
    assert outcomes.counts and status in (0, 1, 5), f"pytest ended with the status {status} after {outcomes.counts}"
    if not outcomes.counts["passed"]:
        raise Skipped("; ".join(sorted(outcomes.reasons)))
