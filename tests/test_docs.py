"""The docs' tables are the code's, and their links and paths lead somewhere."""

import re

import pytest

from doc_tables import DOCS, pages

ROOT = DOCS.parent
PAGES = [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]


def test_the_generated_tables_are_current():
    assert [page.name for page, text in pages() if page.read_text() != text] == [], "run make docs"


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_source_files_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        assert (target := page.parent / file if file else page).exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    folders = "bridge|cli|common|flows|porting|profiles|tasks|tests|training|validation"
    for path in re.findall(rf"`((?:{folders})/[a-z0-9_/]*(?:\.py)?)`", text):
        assert (ROOT / path).exists(), path
