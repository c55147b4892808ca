"""Results as a self-contained HTML page. The CLI prints the same verdict and tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from dien_ctr.reports.formatting import format_cell

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 72rem; margin: 1.5rem auto; padding: 0 1rem;
       overflow-wrap: break-word }
tr > th:first-child { overflow-wrap: anywhere; min-width: 9rem }
h1 { font-size: 1.35rem } h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
.verdict { background: #f1f4f8; border-left: 4px solid #2458b3; padding: .1rem 1rem }
.verdict p:first-child { font-size: 1.15rem; font-weight: 600 }
.note { color: #515c6b; font-size: .9rem; margin: .3rem 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; font-size: .9rem; margin: .5rem 0 }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #dde2e8; text-align: right }
tr > :first-child { text-align: left; padding-left: 0 }
svg { display: block; width: 100%; max-width: 26rem; font-size: 12px }
@media (max-width: 40rem) {
  thead { display: none } tr { display: block; padding: .4rem 0; border-bottom: 1px solid #dde2e8 }
  th, td { display: flex; justify-content: space-between; gap: 1rem; border: 0; padding: 0 }
  td { white-space: nowrap }
  td::before { content: attr(data-heading); color: #515c6b; text-align: left; white-space: normal }
}
"""


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    chart: str = ""  # SVG


@dataclass(frozen=True)
class Page:
    title: str
    verdict: Sequence[str]
    facts: Sequence[str]  # the evaluated rows and the input files
    sections: Sequence[Section]

    def render_html(self) -> str:
        return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(self.title)}</title>
<style>{_STYLE}</style>
<h1>{escape(self.title)}</h1>
<div class="verdict">{_render_elements("p", self.verdict)}</div>
{_render_elements('p class="note"', self.facts)}
{"".join(map(_render_section, self.sections))}
</html>
"""


def tabulate(
    heading: str, records: Iterable[tuple[str, object]], columns: Mapping[str, tuple[str, str]]
) -> tuple[list[str], list[list[str]]]:
    """Return (headings, rows). `columns` maps an attribute to its heading and format. All-None columns are omitted."""
    records = list(records)
    keys = [key for key in columns if any(getattr(record, key) is not None for _, record in records)]
    rows = [[name, *(format_cell(getattr(record, key), columns[key][1]) for key in keys)] for name, record in records]
    return [heading, *(columns[key][0] for key in keys)], rows if keys else []


def _render_elements(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag.split()[0]}>" for text in texts)


def _render_section(section: Section) -> str:
    def render_row(cells: Sequence[str]) -> str:
        pairs = zip(section.headings[1:], cells[1:], strict=True)
        values = "".join(f'<td data-heading="{escape(heading)}">{escape(cell)}</td>' for heading, cell in pairs)
        return f"<tr>{_render_elements('th', cells[:1])}{values}</tr>"

    header, body = _render_elements("th", section.headings), "".join(map(render_row, section.rows))
    table = f"<table><thead><tr>{header}</tr></thead>{body}</table>"
    notes = _render_elements('p class="note"', section.notes)
    return f"{_render_elements('h2', [section.title])}{section.chart}{table if section.rows else ''}{notes}\n"
