"""The manual's examples run and print what it says, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.support import HIDES_BATCHES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PREAMBLE, *SYMPTOMS = (ROOT / "docs/symptoms.md").read_text("utf-8").split("\n## ")
SYMPTOMS = [section for section in SYMPTOMS if "```python" in section]


def blocks(text, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    return [body for kind, body in found if kind == language]


@pytest.mark.slow
@pytest.mark.parametrize("section", SYMPTOMS, ids=lambda section: section.partition("\n")[0])
def test_a_symptoms_example_prints_what_the_page_says(section, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(PREAMBLE + section, "python")), {})
    (promised,) = blocks(section, "")
    if HIDES_BATCHES and "asks for `replay_bytes=`" in section:
        promised = "Train again with SummaryCallback(replay_bytes="
    assert " ".join(promised.split()).removesuffix(" ...") in " ".join(
        capsys.readouterr().out.split()
    )


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]
