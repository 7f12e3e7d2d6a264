"""Fills the templates of the HTML pages. Each page is one file that needs nothing beside it."""

from typing import Any

import jinja2

from opdock_conformance.reports.text import printable


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opdock_conformance.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return printable(environment.get_template(template).render(values))
