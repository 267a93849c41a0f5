import ast
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("coach", "examples", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, timeout=300)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as opened:
        yield source, opened


def test_the_wheel_has_every_file_of_the_package_and_the_examples(wheel):
    source, opened = wheel
    own = {
        f"{prefix}{path.relative_to(source)}"
        for prefix, folder in (("", "coach"), ("coach/", "examples"))
        for path in (source / folder).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert {name for name in opened.namelist() if ".dist-info/" not in name} == own
    assert {"coach/py.typed", "coach/examples/demo/prompts.txt", "coach/runs/report/page.html"} <= own
    assert any(name.endswith("/LICENSE") for name in opened.namelist())


def test_whatever_coach_imports_is_required_or_has_an_extra(wheel):
    source, opened = wheel
    metadata = message_from_bytes(opened.read(next(name for name in opened.namelist() if name.endswith("/METADATA"))))
    declared = {canonicalize_name(Requirement(line).name) for line in metadata.get_all("Requires-Dist")}
    nodes = [node for path in source.glob("coach/**/*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    others = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"coach"}
    needed = {canonicalize_name({"yaml": "pyyaml", "openenv": "openenv-core"}.get(module, module)) for module in others}
    assert "torch" in needed
    assert needed - declared == set()
