"""Sphinx's settings. `make docs` builds the site in build/site, with no network."""

import logging
import re
import shutil
from pathlib import Path

from sphinx_gallery.sorting import ExplicitOrder

import streampca

ROOT = Path(__file__).parents[1]
# The order of the tutorials. Any other script in examples/ comes after them.
TUTORIALS = [
    *("demo", "table", "nao", "bulletin", "wave", "coupled", "single_cell", "stream", "monitor"),
    *("fill_gaps", "cluster", "sparse_loadings", "kernel", "robust"),
]

# Otherwise one of the theme's dependencies sets up logging, and Dask's routine messages fill the terminal.
handler = logging.StreamHandler()
handler.setLevel(logging.WARNING)
logging.basicConfig(handlers=[handler])

project = "streampca"
release = streampca.__version__
extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
templates_path = ["_templates"]
exclude_patterns = ["_templates"]

html_theme = "furo"
html_title = f"streampca {release}"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
smartquotes = False  # it would make a dash of a flag's two hyphens

myst_heading_anchors = 3  # so that links to sections work here as they do on a code host

default_role = "py:obj"  # a name in backticks is code, and a link if the reference has it
autodoc_typehints = "none"  # the docstrings give the types in words
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

# Each tutorial runs in its own folder and writes files there, so a copy of the folder is run.
scripts = ROOT / "build" / "examples"
shutil.rmtree(scripts, ignore_errors=True)
shutil.copytree(ROOT / "examples", scripts, ignore=shutil.ignore_patterns("*-output"))
sphinx_gallery_conf = {
    "examples_dirs": str(scripts),
    "gallery_dirs": "tutorials",
    "filename_pattern": r"\.py$",
    "within_subsection_order": ExplicitOrder([*(f"{name}.py" for name in TUTORIALS), "*"]),
    "capture_repr": (),  # show what a script prints, and no more
    "download_all_examples": False,
    "write_computation_times": False,
    "min_reported_time": 3600,
    "show_signature": False,
    "remove_config_comments": True,
}


# Links that lead out of docs/ on a code host, and their pages on the site.
LINKS = {
    r"examples/(\w+)\.py": r"/tutorials/\1.rst",
    r"examples/?": "/tutorials/index.rst",
    r"benchmarks/README\.md": "/benchmarks.md",
    r"CHANGELOG\.md": "/changelog.md",
    r"README\.md": "/index.md",
    r"docs/([\w.-]+)": r"/\1",
}


def relink(text):
    for path, page in LINKS.items():
        text[0] = re.sub(rf"\]\((?:\.\./)?{path}(?=[)#])", f"]({page}", text[0])


def setup(app):
    app.connect("source-read", lambda app, page, text: relink(text))
    app.connect("include-read", lambda app, path, page, text: relink(text))
