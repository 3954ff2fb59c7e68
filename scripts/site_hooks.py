"""MkDocs hooks. The pages link to files outside `docs/`, so this adds those to the site."""

import importlib
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
OTHER_PAGES = ("CHANGELOG.md", "CONTRIBUTING.md", "workers/README.md")
PUBLIC_MODULES = ("vecrt", "vecrt.learning", "vecrt.cluster")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name in OTHER_PAGES:
        text = re.sub(r"\]\((\.\./)?docs/", r"](\1", (ROOT / name).read_text("utf-8"))
        files.append(File.generated(config, name, content=text))
    for path in sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("examples/*.toml")]):
        text = f"# {path.name}\n\n````{path.suffix[1:]}\n{path.read_text('utf-8')}````\n"
        files.append(File.generated(config, f"examples/{path.name}.md", content=text))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.src_uri in OTHER_PAGES:
        return markdown
    markdown = re.sub(r"\]\(\.\./(examples/[^)]+)\)", r"](\1.md)", markdown).replace("](../", "](")
    return markdown + docstrings() if page.file.src_uri == "api.md" else markdown


def docstrings() -> str:
    """An instruction to mkdocstrings for each public name."""
    names = [
        f"{module}.{name}" for module in PUBLIC_MODULES for name in importlib.import_module(module).__all__
    ]
    names.append("vecrt.learning.sb3.SubprocVecEnv")
    return "\n## Every name in full\n\n" + "".join(f"::: {name}\n\n" for name in names)
