"""Line plots as inline SVG. Colours come from the page's style."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import count, takewhile

Points = Sequence[tuple[float, float]]
_WIDTH, _HEIGHT = 480, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 22, 10, 26
_MAX_DOTS = 30


def ticks(highest: float) -> list[float]:
    """Round values from 0 to `highest` or just past it."""
    highest = highest if highest > 0 else 1
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(each * power for each in (1, 2, 5, 10, 20) if 5 * each * power >= highest)
    return list(takewhile(lambda tick: tick < highest + step * 0.999, (n * step for n in count())))


def plot(
    title: str,
    lines: Mapping[str, Points],
    x_labels: Mapping[float, str],
    y_form: Callable[[float], str],
) -> str:
    """A figure, or nothing if there is no point. The x axis ends at the last of `x_labels`."""
    lines = {name: points for name, points in lines.items() if points}
    if not lines:
        return ""
    y_ticks = ticks(max(y for points in lines.values() for _, y in points))

    def across(x: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * x / max(x_labels), 1)

    def down(y: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * y / y_ticks[-1], 1)

    marks = [
        f'<path class="grid" d="M{_LEFT} {down(y)}H{_WIDTH - _RIGHT}"/>'
        f'<text x="{_LEFT - 8}" y="{down(y) + 4}" text-anchor="end">'
        f"{escape(y_form(y)) if y else 0}</text>"
        for y in y_ticks
    ]
    marks += [
        f'<text x="{across(x)}" y="{_HEIGHT - 6}" text-anchor="middle">{escape(label)}</text>'
        for x, label in x_labels.items()
    ]
    keys = []
    for index, (name, points) in enumerate(lines.items()):
        path = " ".join(f"{across(x)},{down(y)}" for x, y in points)
        dots = "".join(
            f'<circle cx="{across(x)}" cy="{down(y)}" r="2.5">'
            f"<title>{escape(y_form(y))}</title></circle>"
            for x, y in (points if len(points) <= _MAX_DOTS else ())
        )
        marks.append(f'<g class="line{index}"><polyline points="{path}"/>{dots}</g>')
        if name:
            keys.append(f'<span class="key line{index}">{escape(name)}</span>')
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{''.join(keys)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(marks)}</svg></figure>"
    )
