"""SVG charts. Their axes are fixed or start at zero, so that they do not exaggerate small differences."""

from collections.abc import Mapping, Sequence
from html import escape
from math import floor, log10
from textwrap import wrap

from dien_model.evaluation.confidence_intervals import Interval

_LEFT, _WIDTH, _TOP, _HEIGHT = 50, 270, 10, 200
_MAX_LABEL_LENGTH = 36  # characters per line
_BLUE, _GREY = "#2458b3", "#c5ccd6"


def _compute_axis_maximum(value: float) -> float:
    """Return an axis maximum of at least `value` that divides into five round ticks."""
    unit: float = 10.0 ** floor(log10(max(value, 1e-9)))
    return next(step * unit for step in (1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10) if step * unit >= value)


def _render_svg(label: str, height: int, parts: list[str]) -> str:
    return f'<svg role="img" aria-label="{escape(label)}" viewBox="0 0 345 {height}">{"".join(parts)}</svg>'


def _render_text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _render_line(points: Sequence[tuple[float, float]], colour: str = _GREY, width: int = 1) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _render_dot(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{_BLUE}"/>'


def draw_intervals(
    label: str, intervals: Mapping[str, Interval], axis: tuple[float, float] | None = None, is_percentage: bool = False
) -> str:
    """Plot each value with its interval, on `axis` or on one that starts at zero."""
    if not intervals:
        return ""
    low, high = axis or (0, _compute_axis_maximum(max(interval.high for interval in intervals.values())))

    def to_pixel(value: float) -> float:
        return 22 + 300 * min(max((value - low) / (high - low), 0), 1)

    y, marks = 18, [_render_text(172, 12, label)]
    for name, interval in intervals.items():
        for line in wrap(name, _MAX_LABEL_LENGTH):
            marks.append(_render_text(26, y := y + 15, line, "start"))
        marks.append(_render_line([(to_pixel(interval.low), y := y + 11), (to_pixel(interval.high), y)], _BLUE, 2))
        marks.append(_render_dot(to_pixel(interval.value), y))
        y += 12
    grid = []
    for tick in (low + (high - low) * n / 5 for n in range(6)):
        x, text = to_pixel(tick), f"{100 * tick:g}%" if is_percentage else f"{tick:g}"
        grid += [_render_line([(x, 18), (x, y)], "#e6eaef"), _render_text(x, y + 15, text)]
    return _render_svg(label, y + 22, grid + marks)


def draw_calibration_curve(label: str, points: Sequence[tuple[float, float]]) -> str:
    """Plot (predicted, observed) `points` on equal axes from zero."""
    maximum = _compute_axis_maximum(max(map(max, points)))

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        return _LEFT + _WIDTH * x / maximum, _TOP + _HEIGHT * (1 - y / maximum)

    parts = [
        _render_line([to_pixels(0, maximum), to_pixels(0, 0), to_pixels(maximum, 0)]),
        _render_line([to_pixels(0, 0), to_pixels(maximum, maximum)]),
    ]
    for tick in (maximum * n / 5 for n in range(6)):
        text = f"{100 * tick:.3g}%"
        parts += [
            _render_text(to_pixels(tick, 0)[0], _TOP + _HEIGHT + 16, text),
            _render_text(_LEFT - 6, to_pixels(0, tick)[1] + 4, text, "end"),
        ]
    parts += [
        _render_text(*to_pixels(maximum / 2, -0.17 * maximum), "predicted"),
        _render_text(*to_pixels(0.03 * maximum, 0.96 * maximum), "observed", "start"),
    ]
    parts += [
        _render_line([to_pixels(*point) for point in points], _BLUE),
        *(_render_dot(*to_pixels(*point)) for point in points),
    ]
    return _render_svg(label, _TOP + _HEIGHT + 42, parts)
