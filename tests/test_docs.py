"""The examples and the Python in the docs run as they stand."""

import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from types import FunctionType

import pytest

from tests.checks import ROOT, slow, tiers
from vecrt import learning
from vecrt.supervisor.options import Options

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "workers/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]
# Each example's arguments, and a pattern for its output.
EXAMPLES = {
    "a2c": ([], r"mean return: \d\d\d"),
    "auxiliary_loss": ([], r"the error fell from 0\.[5-9]\d to 0\.[0-3]\d"),
    "quickstart": ([], r"episodes ended; a batch has the shape \(64, 4\)"),
    "sensor_env": ([], r"Rover.charge \(4, 3\) \[ 0. 20. 19.\]"),
    "graph_env": ([], r"a minibatch: GraphBatch\(3 graphs"),
    "numpy_architecture": ([], r"at first \d\d, at last \d\d\d"),
    "tianshou_collector": ([], r"10 episodes; returns equal lengths: True"),
    "minari_dataset": ([], r"20 episodes, \d+ steps\nthe first replays exactly: True"),
    "recurrent_ppo": ([], r"at first -0\.\d\d, at last (0\.9\d|1\.00)"),
    "tool_agents": ([], r"0: 8 ep.*\n.*1: 7 ep.*WaitTimeout.*\n.*2: 7 ep.*UnicodeDecodeError.*\n.*3: 8 ep"),
    "tree_search": ([], r"balanced for 200 steps"),
    "multi_agent": (["3000"], r"24 rows.*\nat random: -2\d.*\ntrained: -\d"),
    "tune_sweep": ([], r"2 trials, 0 errors; best: \{'learning_rate': 0.001\}"),
    "shortest_path": (["100"], r"mean return: -\d"),
}


QUICK = [
    page
    for page in PAGES
    if page.stem in {"README", "acting", "control", "multi-agent", "failures", "workers", "waiting"}
]


def blocks_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(command, folder):
    # While other tests have the other cores, torch's threads would wait for each other most of the time.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", tiers(filter(blocks_of, PAGES), *QUICK), ids=lambda page: page.stem)
def test_a_pages_code_runs(page, tmp_path):
    blocks = blocks_of(page)
    if page.stem == "tutorial":
        (tmp_path / "reach.py").write_text(blocks.pop(0))
    (tmp_path / "page.py").write_text("\n".join(blocks))
    run([sys.executable, "page.py"], tmp_path)


@slow
def test_the_tutorials_commands_run(tmp_path):
    page, vecrt = ROOT / "docs/tutorial.md", Path(sys.executable).with_name("vecrt")
    (tmp_path / "reach.py").write_text(blocks_of(page)[0])
    lines = [line.split() for block in blocks_of(page, "sh") for line in block.splitlines()]
    out = "".join(run([vecrt, *words[1:]], tmp_path) for words in lines if words[0] == "vecrt")
    assert float(re.search(r"success rate (\S+)", out)[1]) > 0.9
    assert (tmp_path / "runs/reach-on-ray/curve.png").exists()


@pytest.mark.parametrize(
    "name", tiers([path.stem for path in sorted(ROOT.glob("examples/*.py"))], "quickstart", "sensor_env")
)
def test_an_example_runs(name, tmp_path):
    arguments, pattern = EXAMPLES[name]
    out = run([sys.executable, "-m", f"examples.{name}", *arguments], tmp_path)
    assert re.search(pattern, out), out


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), f"{page.name} links to {target}"
            if heading:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert heading in anchors, f"{page.name} links to #{heading}"


@pytest.mark.parametrize("name", ["vecrt", "vecrt.learning", "vecrt.cluster"])
def test_the_api_page_has_every_public_name_and_method(name):
    text, module = (ROOT / "docs/api.md").read_text(), importlib.import_module(name)
    for public in module.__all__:
        assert re.search(rf"`{public}\b", text)
        kind = getattr(module, public)
        # The pages that it links to list the methods of the two interfaces.
        page = (
            "networks"
            if "Architecture" in public
            else "sensors"
            if ".sensing." in kind.__module__ or public == "WriteAdapter"
            else "api"
        )
        words = set(re.findall(r"\w+", text + (ROOT / f"docs/{page}.md").read_text()))
        for base in [base for base in getattr(kind, "__mro__", ()) if base.__module__.startswith("vecrt")]:
            methods = {
                key
                for key, value in vars(base).items()
                if isinstance(value, FunctionType | property | classmethod | staticmethod)
            }
            assert {key for key in methods if not key.startswith("_")} <= words, public


def test_the_api_page_has_every_keyword():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    for function in (Options, learning.train, learning.evaluate, learning.export):
        assert {name for name in inspect.signature(function).parameters if name[0] != "_"} <= words
