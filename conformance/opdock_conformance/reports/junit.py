"""JUnit XML, as pytest writes it: an expected failure is a skipped test."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from opdock_conformance.reports.text import printable
from opdock_conformance.results import Report

_TAGS = {
    "failed": "failure",
    "xpassed": "failure",
    "crashed": "error",
    "xfailed": "skipped",
    "skipped": "skipped",
}


def render(report: Report) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="opdock")
    properties = SubElement(suite, "properties")
    for name, value in report.environment.items():
        SubElement(properties, "property", name=printable(name), value=printable(value))

    for result in report.results:
        case = _add_case(suite, f"{result.plugin}.{result.op}", result.id, result.seconds)
        if result.status in _TAGS:
            element = _add_outcome(case, result.status, result.message)
            if result.detail:
                element.text = printable(f"{result.describe()}\n\n{result.detail.script}")
    for number, problem in enumerate(report.problems, start=1):
        _add_outcome(_add_case(suite, "opdock", f"problem {number}", 0), "crashed", problem)

    suite.set("tests", str(len(suite.findall("testcase"))))
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("time", f"{sum(result.seconds for result in report.results):.3f}")
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _add_case(suite: Element, group: str, name: str, seconds: float) -> Element:
    return SubElement(
        suite, "testcase", classname=printable(group), name=printable(name), time=f"{seconds:.3f}"
    )


def _add_outcome(case: Element, status: str, message: str) -> Element:
    return SubElement(case, _TAGS[status], type=status, message=printable(message))
