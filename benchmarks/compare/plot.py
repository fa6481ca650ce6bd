"""The runs as an SVG bar plot."""

from statistics import median

from benchmarks.compare.contenders import CONTENDERS

# An image cannot know the page's colour. Each of these has a contrast of 4 on white and on black.
_INK, _OURS = "#767d86", "#2f7de1"
_WIDTH, _LEFT, _LONGEST, _TOP, _ROW = 680, 190, 410, 58, 28


def plot(results, args):
    costs = {name: [run["cpu_ms"] for run in runs] for name, runs in results.items()}
    scale = _LONGEST / max(map(max, costs.values()))
    title = "CPU of one streamed turn (less is better)"
    load = f"{args.sessions} sessions × {args.turns} turns, {args.chunks} chunks a reply."
    if args.runs > 1:
        load += f" Median of {args.runs} runs; the line spans least to most."
    shapes = [
        f"<title>{title}</title>",
        f'<text x="8" y="20" font-size="16" font-weight="bold">{title}</text>',
        f'<text x="8" y="40" font-size="12">{load}</text>',
    ]
    for row, name in enumerate(sorted(costs, key=lambda name: median(costs[name]))):
        shapes += _bar(CONTENDERS[name], costs[name], _TOP + row * _ROW, scale)
    height = _TOP + len(costs) * _ROW
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="14" fill="{_INK}">'
    )
    return "\n".join([head, *shapes, "</svg>\n"])


def _bar(contender, costs, y, scale):
    least, middle, most = (pick(costs) * scale for pick in (min, median, max))
    return [
        f'<g fill="{_OURS if contender.client == "ours" else _INK}">',
        f'<text x="{_LEFT - 10}" y="{y + 14}" text-anchor="end">{contender.label}</text>',
        f'<rect x="{_LEFT}" y="{y}" width="{middle:.1f}" height="18" rx="2" fill-opacity="0.6"/>',
        f'<rect x="{_LEFT + least:.1f}" y="{y + 8}" width="{most - least:.1f}" height="2"/>',
        f'<text x="{_LEFT + most + 8:.1f}" y="{y + 14}">{median(costs):.1f} ms</text>',
        "</g>",
    ]
