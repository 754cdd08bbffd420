"""Writing report.html, and the figures and tables for a paper."""

import base64
import io
import warnings
from pathlib import Path

import jinja2
import matplotlib

from jgprior._files import write_whole
from jgprior.runner.config import yaml_text
from jgprior.runner.report import figures, tables
from jgprior.runner.report.results import Run


def _rendered(drawing: figures.Drawing, kind: str) -> bytes:
    image = io.BytesIO()
    drawing.figure.savefig(image, format=kind, bbox_inches="tight")
    return image.getvalue()


def write_report(run: Run, *, exports: bool = False) -> Path:
    """One page that needs no network. `exports` adds figures/ as PDF and SVG, and tables/ as Markdown and LaTeX."""
    folder, embedded = run.folder.path, []
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for drawing in figures.draw(run):
            svg = _rendered(drawing, "svg")
            embedded.append((drawing.caption, base64.b64encode(svg).decode()))
            if exports:
                write_whole(folder / "figures" / f"{drawing.name}.svg", svg)
                write_whole(folder / "figures" / f"{drawing.name}.pdf", _rendered(drawing, "pdf"))
    results = tables.summary(run, tables.headline(run))
    if exports:
        write_whole(folder / "tables" / "results.md", results.markdown())
        write_whole(folder / "tables" / "results.tex", results.latex())
    rest = [name for name in run.metrics if name not in results.header]
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        name=run.config.study.name,
        description=run.config.study.description,
        results=results,
        statements=tables.statements(run),
        figures=embedded,
        notices=tables.notices(run, limit=30),
        diagnostics=tables.summary(run, rest, paired=False) if rest else None,
        manifest=run.folder.manifest,
        config=yaml_text.dump(run.config.resolved()),
    )
    write_whole(folder / "report.html", page)
    return folder / "report.html"
