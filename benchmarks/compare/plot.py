"""The record of a run as an SVG bar plot."""

from statistics import median

from benchmarks.compare.contenders import CONTENDERS

# An image cannot know the page's colour. Each of these has a contrast of 4 on white and on black.
_INK, _OURS = "#767d86", "#2f7de1"
_WIDTH, _LEFT, _LONGEST, _TOP, _ROW = 760, 250, 380, 74, 28


def plot(record):
    settings = record["settings"]
    costs = {
        name: [median(run[key] for run in runs) for key in ("loop_ms", "cpu_ms")]
        for name, runs in record["results"].items()
        if not CONTENDERS[name].stream  # Another stream's costs would not be comparable.
    }
    scale = _LONGEST / max(in_all for _, in_all in costs.values())
    title = "CPU of one streamed turn (less is better)"
    load = (
        f"{settings['sessions']} sessions over TLS, {settings['chunks']} chunks a reply, "
        f"{settings['chunk_delay'] * 1000:g} ms apart."
    )
    key = "Solid: on the app's event loop. Pale: in other threads and processes."
    shapes = [
        f"<title>{title}</title>",
        f'<text x="8" y="20" font-size="16" font-weight="bold">{title}</text>',
        f'<text x="8" y="40" font-size="12">{load}</text>',
        f'<text x="8" y="56" font-size="12">{key}</text>',
    ]
    for row, name in enumerate(sorted(costs, key=costs.get)):
        shapes += _bar(CONTENDERS[name], *costs[name], _TOP + row * _ROW, scale)
    height = _TOP + len(costs) * _ROW
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="14" fill="{_INK}">'
    )
    return "\n".join([head, *shapes, "</svg>\n"])


def _bar(contender, on_loop, in_all, y, scale):
    bar = f'<rect x="{_LEFT}" y="{y}" height="18" rx="2"'
    figures = f"{on_loop:.1f} of {in_all:.1f} ms"
    return [
        f'<g fill="{_OURS if contender.client == "ours" else _INK}">',
        f'<text x="{_LEFT - 10}" y="{y + 14}" text-anchor="end">{contender.label}</text>',
        f'{bar} width="{in_all * scale:.1f}" fill-opacity="0.35"/>',
        f'{bar} width="{on_loop * scale:.1f}"/>',
        f'<text x="{_LEFT + in_all * scale + 8:.1f}" y="{y + 14}">{figures}</text>',
        "</g>",
    ]
