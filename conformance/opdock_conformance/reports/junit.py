"""JUnit XML, as pytest writes it: an expected failure is a skipped test."""

from xml.etree import ElementTree

from opdock_conformance.reports.matrix import printable
from opdock_conformance.results import Report

_TAGS = {
    "failed": "failure",
    "xpassed": "failure",
    "crashed": "error",
    "xfailed": "skipped",
    "skipped": "skipped",
}


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="opdock")

    def add(group: str, name: str, status: str, message: str, text: str = "") -> None:
        names = {"classname": printable(group), "name": printable(name)}
        case = ElementTree.SubElement(suite, "testcase", names)
        if status in _TAGS:
            outcome = {"type": status, "message": printable(message)}
            ElementTree.SubElement(case, _TAGS[status], outcome).text = printable(text)

    for result in report.results:
        text = f"{result.describe()}\n\n{result.detail.script}" if result.detail else ""
        add(f"{result.plugin}.{result.op}", result.id, result.status, result.message, text)
    for number, problem in enumerate(report.problems, start=1):
        add("opdock", f"problem {number}", "crashed", problem)
    suite.set("tests", str(len(suite)))
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
