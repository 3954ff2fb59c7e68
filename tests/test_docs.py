"""The examples and the Python in the docs run as they stand."""

import importlib
import re
import subprocess
import sys

import pytest

from tests.checks import ROOT, start_script

PAGES = [ROOT / "README.md", ROOT / "workers/README.md", *sorted(ROOT.glob("docs/*.md"))]
# Each example's arguments, and a pattern for its output.
EXAMPLES = {
    "quickstart": ([], r"episodes ended; a batch has the shape \(64, 4\)"),
    "sensor_env": ([], r"Rover.charge \(4, 3\) \[ 0. 20. 19.\]"),
    "graph_env": ([], r"a minibatch: GraphBatch\(3 graphs"),
    "numpy_architecture": ([], r"at first \d\d, at last \d\d\d"),
    "shortest_path": (["100"], r"mean return: -\d"),
}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.stem)
def test_a_pages_code_runs(page, tmp_path):
    script = start_script(tmp_path, code_of(page))
    try:
        out, err = script.communicate(timeout=200)
    finally:
        script.kill()
    assert script.returncode == 0, out + err


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("examples/*.py"))])
def test_an_example_runs(name, tmp_path, monkeypatch):
    arguments, pattern = EXAMPLES[name]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-m", f"examples.{name}", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and re.search(pattern, done.stdout), done.stdout + done.stderr


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("module", ["vecrt", "vecrt.learning", "vecrt.cluster"])
def test_the_api_page_has_every_public_name(module):
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert set(importlib.import_module(module).__all__) <= words
