"""Settings for Sphinx. Its sources start at the root, so that links work as in the repository."""

project = "metadeconf"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs", "docs/**", "experiments", "experiments/*.md"]

myst_heading_anchors = 4
default_role = "code"  # The docstrings put code between single backticks.
autodoc_typehints = "none"  # The docstrings give shapes, which say more than the types.
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_attr_annotations = False
napoleon_use_ivar = True
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

smartquotes = False  # Quoted values must stay fit to paste.

html_theme = "furo"
html_title = project
html_static_path = html_css_files = ["site.css"]
html_extra_path = ["index.html"]
html_show_copyright = False
html_copy_source = False
