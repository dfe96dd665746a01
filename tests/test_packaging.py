"""Nothing sends an installer to PyPI for this project's name."""

import re

from loader.errors import EXTRAS
from tests.support.oracle import ROOT


def test_messages_and_combined_extras_name_what_each_extra_holds():
    project = (ROOT / "pyproject.toml").read_text()
    for extra, requirement in EXTRAS.items():
        assert f'\n{extra} = ["{requirement}"]\n' in project
        assert project.count(f'"{requirement}"') == 3, "its own extra, all and dev"


def test_no_text_installs_the_project_by_name():
    for pattern in ("pyproject.toml", "*.md", "docs/*.md", "loader/**/*.py"):
        for file in ROOT.glob(pattern):
            assert not re.search(
                r"pip install.*torch-export-loader|torch-export-loader\[", file.read_text()
            ), file
