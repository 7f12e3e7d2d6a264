"""One HTML page that needs nothing beside it."""

import jinja2

from opdock_conformance.reports import matrix
from opdock_conformance.results import BAD, Report


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opdock_conformance.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        report=report,
        families=matrix.families(report),
        rows=matrix.rows(report),
        notes=matrix.notes(report),
        bad=BAD,
    )
    return matrix.printable(page)
