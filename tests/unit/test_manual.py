"""The manual names every finding, option and knob, and its links work."""

import re

import pytest
import typer

from autotune.cli import app
from kit import ROOT
from search_spaces.knobs import KNOBS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_finding_code_is_explained():
    source = "".join(file.read_text() for file in (ROOT / "autotune").rglob("*.py"))
    listed = set(re.findall(r"^\| `([\w-]+)`", (ROOT / "docs/findings.md").read_text(), re.M))
    assert set(re.findall(r'Finding\(\s*"([\w-]+)"', source)) <= listed
    assert not [code for code in listed if f'"{code}"' not in source]


def test_every_option_is_explained():
    page = (ROOT / "docs/cli.md").read_text()
    for command in typer.main.get_command(app).commands.values():
        options = [name for p in command.params for name in p.opts if name.startswith("-")]
        assert options and not [name for name in options if f"`{name}" not in page]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert not [link for link in links if not (page.parent / link).exists()]


@pytest.mark.parametrize("name", KNOBS)
def test_the_table_of_knobs_agrees_with_the_code(name):
    page = (ROOT / "docs/search-spaces.md").read_text()
    [row] = [line.split(" | ") for line in page.splitlines() if line.startswith(f"| `{name}`")]
    assert row[1].startswith('`"auto"`' if KNOBS[name].searched else '`"keep"`')
    assert KNOBS[name].drawback in row[3]
