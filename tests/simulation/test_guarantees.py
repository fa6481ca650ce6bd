"""The page of guarantees may cite only tests that exist."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/guarantees.md").read_text(encoding="utf-8")
CITATION = re.compile(r"\[(test_\w+)\]\(\.\./(tests/[\w/]+\.py)\)")


def test_every_cited_test_exists():
    cited = CITATION.findall(PAGE)
    assert len(cited) == PAGE.count("[test_") > 0
    for name, path in cited:
        module = ast.parse((ROOT / path).read_text(encoding="utf-8"))
        assert name in [getattr(node, "name", None) for node in module.body], path


def test_every_guarantee_cites_a_test():
    tables = re.findall(r"^\| Guarantee .*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    assert tables
    assert [row for row in "".join(tables).splitlines() if not CITATION.search(row)] == []
