"""Every relative link in the docs leads to a file, and every anchor to a heading."""

import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them: a heading that is repeated gets a number."""
    found, seen = tokens(page), Counter()
    for opening, heading in pairwise(found):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            name = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def links(page):
    """Each as it is written, its file, and its anchor."""
    for token in tokens(page):
        for child in token.children or ():
            link = child.attrs.get("href") or child.attrs.get("src")
            if link and not (parts := urlsplit(link)).scheme:
                file = page.parent / unquote(parts.path) if parts.path else page
                yield link, file.resolve(), unquote(parts.fragment)


def broken(page, root=ROOT):
    return [
        link
        for link, file, anchor in links(page)
        if not (file.exists() and file.is_relative_to(root))
        or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_its_links_resolve(page):
    assert broken(page) == []


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {file for _, file, _ in links(readme)} == {readme}


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `run` step, again\n## A\n## A\n```\n# code\n```\n")
    good = ["other.md", "other.md#the-run-step-again", "other.md#a-1", "#top"]
    bad = ["gone.md", "other.md#a-2", "other.md#code", "#a", ".."]
    rows = "".join(f"| [two words]({link}) |\n" for link in good + bad)
    page = tmp_path / "page.md"
    page.write_text(f"# Top\n\n| Link |\n|---|\n{rows}\n![](gone.png) `[a](code.md)`\n")
    assert broken(page, tmp_path) == [*bad, "gone.png"]
