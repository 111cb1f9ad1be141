"""Reports as one HTML file that works offline."""

from tracer.views.html.diff import render_diff_html
from tracer.views.html.report import render_html

__all__ = ["render_diff_html", "render_html"]
