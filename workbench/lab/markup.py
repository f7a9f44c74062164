"""The HTML that notebooks show. It comes from the Jinja templates in `templates/`, which escape all text."""

from typing import Any

import jinja2
from IPython.display import HTML

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("workbench.lab"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters["commas"] = "{:,.0f}".format
# Without these classes, JupyterLab would typeset whatever stands between two dollar signs.
_TEMPLATES.globals["no_math"] = "tex2jax_ignore mathjax_ignore"


def render(template: str, **values: Any) -> HTML:
    """Fill in `templates/TEMPLATE.html`. A value that is `HTML` already is included as it is."""
    return HTML(_TEMPLATES.get_template(f"{template}.html").render(values))
