"""The report as one self-contained web page."""

from pathlib import Path

import jinja2

from minirl.audit.report import Report


def render(report: Report) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    return template.render(report=report)
