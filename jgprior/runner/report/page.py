"""Writing report.html, and the figures and tables for a paper."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

from jgprior._files import write_whole
from jgprior.runner.config import yaml_text
from jgprior.runner.report import mixed, single, tables
from jgprior.runner.report.results import Run


def _rendered(drawing: Any, kind: str) -> bytes:
    image = io.BytesIO()
    drawing.figure.savefig(image, format=kind, bbox_inches="tight")
    return image.getvalue()


def _study_page(run: Run, exports: bool, **common: Any) -> str:
    import matplotlib

    from jgprior.runner.report import figures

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
    return single.render(
        "page.html",
        results=results,
        statements=tables.statements(run),
        figures=embedded,
        notices=tables.notices(run, limit=30),
        diagnostics=tables.summary(run, rest, paired=False) if rest else None,
        **common,
    )


def write_report(run: Run, *, exports: bool = False) -> Path:
    """One page that needs no network. `exports` adds figures/ as PDF and SVG, and tables/ as Markdown and LaTeX."""
    study, only = run.config.study, run.records.get(run.config.trials[0].id) if len(run.config.trials) == 1 else None
    common = {
        "name": study.name,
        "description": study.description,
        "manifest": run.folder.manifest,
        "config": yaml_text.dump(run.config.resolved()),
    }
    details = only["details"] if only and run.history.empty else {}  # only a study's page draws a history
    if exports or not details.keys() & {"report", "prior_report", "mixed_report"}:
        page = _study_page(run, exports, **common)
    if only and "report" in details:
        page = single.fit_page(only, **common)
    elif only and "mixed_report" in details:
        page = mixed.mixed_page(only, **common)
    elif only and "prior_report" in details:
        page = single.prior_page(details["prior_report"], only["warnings"], details["about"]["advice"], **common)
    write_whole(run.folder.path / "report.html", page)
    return run.folder.path / "report.html"
