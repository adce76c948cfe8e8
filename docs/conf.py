"""The site that `make docs` builds, from pages that hold nothing but plain Markdown.

Its sources are the whole repository, so that a link out of docs/ works as it does on a forge.
"""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
from api_reference import api_reference

project = html_title = "envpool-mgr"
extensions = ["myst_parser"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**", "examples/README.md"]
exclude_patterns = [".*", "site"]
myst_heading_anchors = 4
smartquotes = False  # an error message in a heading must stay as it is printed
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"
html_theme = "furo"
html_copy_source = html_show_copyright = False
html_show_search_summary = False  # a browser would not fetch the excerpts from files
html_static_path = ["_static"]
html_js_files = ["search.js"]


def navigation(index):
    """The sidebar has the sections of index.md, so a page that it omits fails the build."""
    for section in index.split("\n## ")[1:]:
        pages = dict.fromkeys(re.findall(r"\]\((\S+)\.md\)", section))
        caption = section.partition("\n")[0]
        yield "\n".join(["```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```"])


def complete(app, page, source):
    if page == root_doc:
        source[0] = "\n\n".join([source[0], *navigation(source[0])])
    elif page == "docs/reference/api":
        source[0] = "\n\n".join([source[0], *api_reference(app.srcdir)])


def add_front_page(app, error):
    redirect = f'<meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
    (app.outdir / "index.html").write_text(redirect)


def setup(app):
    app.connect("source-read", complete)
    app.connect("build-finished", add_front_page)
