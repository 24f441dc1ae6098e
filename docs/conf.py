"""Builds the README, docs/ and examples/ into a site, with `make docs`. The pages stay plain Markdown."""

import pathlib
import re
import shutil

ROOT = pathlib.Path(__file__).parents[1]

project = html_title = "mgpu"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "docs/*.md", "examples/*.py"]
source_suffix = {".md": "markdown", ".py": "markdown"}
myst_heading_anchors = 3
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    "exclude-members": "allocate, tree_flatten, tree_unflatten",
}
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"
html_theme = "furo"
html_show_copyright = html_copy_source = html_show_sphinx = False


def _contents(readme):
    """Lists the pages as the README's table does, then any others, then the examples."""
    tabled = re.findall(r"^\| \[.*?\]\((docs/\w+)\.md\)", readme, re.M)
    others = [f"docs/{page.stem}" for page in sorted(ROOT.glob("docs/*.md"))]
    examples = [f"examples/{program.stem}" for program in sorted(ROOT.glob("examples/*.py"))]
    groups = {"Manual": dict.fromkeys(tabled + others), "Examples": examples}
    return "".join(
        "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```\n"])
        for caption, pages in groups.items()
    )


def _without_folder_links(text, page):
    """A repository's host shows folders, and a site cannot. The examples' folder leads to the first of them."""

    def relink(link):
        target = (ROOT / page).parent / link[2]
        if not link[2] or not target.is_dir():
            return link[0]
        first = min(target.glob("*.py")) if target.resolve() == ROOT / "examples" else None
        return f"[{link[1]}]({link[2].rstrip('/')}/{first.name})" if first else link[1]

    return re.sub(r"\[([^\]]*)\]\(([\w./]*)\)", relink, text)


def _read(app, page, source):
    if page.startswith("examples/"):
        source[0] = f"# `{page.removeprefix('examples/')}.py`\n\n````python\n{source[0]}````\n"
    else:
        source[0] = _without_folder_links(source[0], page) + (_contents(source[0]) if page == root_doc else "")


def _docstring(app, what, name, obj, options, lines):
    """Docstrings mark code as Markdown does."""
    lines[:] = re.sub(r"(?<!`)`([^`]+?) ?`(?!`)", r"\\ ``\1``\\ ", "\n".join(lines)).split("\n")


def _finish(app, error):
    if not error:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", _read)
    app.connect("autodoc-process-docstring", _docstring, priority=400)
    app.connect("build-finished", _finish)
