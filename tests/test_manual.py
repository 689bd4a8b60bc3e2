"""The manual's links lead somewhere, and its commands are ones that hyperprune takes."""

import re
import shlex

import pytest

from commands import ROOT
from hyperprune.cli import _parsers
from hyperprune.cli.run import config_from

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}
BLOCKS = [block for text in TEXTS.values() for block in re.findall(r"```sh\n(.*?)```", text, re.S)]
COMMANDS = [
    line for block in BLOCKS for line in re.findall("^hyperprune (.*)", block.replace("\\\n", ""), re.M)
]


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", head).lower().replace(" ", "-")
        for head in re.findall("^#+ (.*)", TEXTS[page], re.M)
    }


def test_every_link_has_its_page_and_heading():
    broken = []
    for page, text in TEXTS.items():
        for link in re.findall(r"(?:\]\(|src=\")(?!https?:)([^)\"]+)", text):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_parses_and_its_settings_load(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.yaml").write_text("extends: demo")
    (tmp_path / "supernet.py").write_text("from hyperprune import Choice")
    name, *words = shlex.split(line.partition(" -- ")[0], comments=True)
    args = _parsers()[1][name].parse_intermixed_args(words)
    if name == "run":
        for value in (word.partition("=")[2] for word in args.config):
            if not (path := tmp_path / value.partition(":")[0]).exists():
                path.touch() if path.suffix in (".csv", ".npz") else path.mkdir(parents=True)
        assert config_from(args.config).name
