"""The docs' examples run, and the code keeps to its architecture."""

import ast
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

from loader.passes.devices.rules import RULES
from tests.support.oracle import ROOT, SIMULATED, python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    """A block that needs a network is fenced as ``py`` or ``sh``, and is not run."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def scripts(page):
    """A page's code. A block that starts with a file's name in a comment begins a new script."""
    # AOTInductor needs a compiler, and the simulated GPUs run no compiled kernels.
    can_compile = shutil.which("g++") and not SIMULATED
    runnable = [block for block in blocks(page, "python") if can_compile or "aoti_" not in block]
    return [script for script in re.split(r"^# \w+\.py\n", "".join(runnable), flags=re.MULTILINE) if script]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path):
    if page.name == "torchscript.md" and not hasattr(torch.jit, "save"):
        pytest.skip("this torch has no TorchScript")
    if page.name == "deploying.md":
        pytest.importorskip("onnxruntime")
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    for script in scripts(page):
        python(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{script}", cwd=tmp_path)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name
)
def test_commands_print_what_the_docs_show(page):
    for session in "".join(blocks(page, "console")).split("$ ")[1:]:
        command, _, expected = session.partition("\n")
        result = subprocess.run(
            [sys.executable, "-m", *shlex.split(command)], cwd=ROOT, capture_output=True, text=True
        )
        numbers = r"-?\d+\.[\d.]+\S*"
        assert re.sub(numbers, "#", result.stdout).split() == re.sub(numbers, "#", expected).split()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_rule_is_documented():
    assert re.findall(
        r"^\| `([a-z-]+)` \|", (ROOT / "docs" / "relocation.md").read_text(), re.MULTILINE
    ) == list(RULES)


def test_private_torch_api_stays_in_the_bridge():
    for file in set(ROOT.glob("loader/**/*.py")) - {
        *ROOT.glob("loader/bridge/**/*.py"),
        ROOT / "loader/pt2/writing.py",
    }:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute):
                assert not re.search(r"\btorch(\.\w+)*(\.| import .*\b)_[^_]", ast.unparse(node)), file
