"""The code in the README and the docs runs, and what is generated is current.

A page's `python` and `sh` blocks run in order, in one namespace and one empty folder. A block with title="NAME" is
written to that file instead, and one marked `norun` is at most parsed.
"""

import ast
import functools
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from opframe.schema import loader
from opframe.schema.attributes import LIST_KINDS, SCALAR_KINDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# The blocks become the main module, as they would for a reader who pastes them into a script.
RUNNER = """
def _run_page():
    import importlib, json, pathlib, subprocess, sys
    page = sys.argv.pop()
    for kind, line, code in json.load(sys.stdin):
        print(f"--- {page}:{line}", flush=True)
        if kind == "python":
            exec(compile("\\n" * line + code, page, "exec"), globals())
        elif kind == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            pathlib.Path(kind.removeprefix("file:")).write_text(code, encoding="utf-8")
            importlib.invalidate_caches()
_run_page()
"""


def steps_of(page):
    steps = []
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type != "fence":
            continue
        language, *marks = token.info.split() or [""]
        language = {"bash": "sh", "shell": "sh", "py": "python"}.get(language, language)
        if language == "python":
            ast.parse(token.content, f"{page}:{token.map[0]}")
        if title := re.search(r'title="(.+?)"', token.info):
            steps.append((f"file:{title[1]}", token.map[0] + 1, token.content))
        elif language in ("python", "sh") and "norun" not in marks:
            steps.append((language, token.map[0] + 1, token.content))
    return steps


def run_page(page, folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    return subprocess.run(
        [sys.executable, "-c", RUNNER, str(page)],
        input=json.dumps(steps_of(page)),
        cwd=folder,
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("page", [page for page in PAGES if steps_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    done = run_page(page, tmp_path)
    assert done.returncode == 0, done.stdout[-4000:]


@pytest.mark.parametrize("block", ["```python\nassert x == 2\n```", "```sh\nfalse\ntrue\n```"])
def test_a_failing_block_fails_its_page(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nx = 1\n```\n\n{block}\n")
    done = run_page(page, tmp_path)
    assert done.returncode == 1
    assert "page.md:5" in done.stdout


@functools.cache
def anchors(page):
    """As GitHub makes them from headings."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    headings = [text.content for opening, text in itertools.pairwise(tokens) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    inline = [child for token in MarkdownIt().parse(page.read_text(encoding="utf-8")) for child in token.children or ()]
    targets = [
        token.attrGet("href") or token.attrGet("src") for token in inline if token.type in ("link_open", "image")
    ]
    local = [to.partition("#") for to in targets if "://" not in to]
    assert [file for file, _, _ in local if not (page.parent / file).exists()] == []
    assert [to for file, _, to in local if to and to not in anchors(page.parent / file if file else page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`((?:opframe|kernels|benchmarks|tests)/[\w/.]*)`", page.read_text(encoding="utf-8"))
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_op_reference_and_the_stub_are_current():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/generate_docs.py", "--check"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_schema_field_is_documented():
    text = (ROOT / "docs/schemas.md").read_text(encoding="utf-8")
    fields = [*loader._OP_FIELDS, *loader._INPUT_FIELDS, *loader._ATTRIBUTE_FIELDS, *SCALAR_KINDS, *LIST_KINDS]
    assert [field for field in fields if f"`{field}`" not in text] == []


def test_the_tutorial_builds_the_example():
    files = {kind: code for kind, _, code in steps_of(ROOT / "docs/tutorial.md")}
    assert files["file:temporal_shift.yaml"] == (ROOT / "examples/temporal_shift.yaml").read_text()
    example = (ROOT / "examples/temporal_shift.py").read_text()
    assert "@" + files["file:temporal_shift.py"].partition("@")[2] in example
