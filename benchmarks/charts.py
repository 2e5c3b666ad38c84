"""The docs' charts, as SVG text. Written directly, each is a few kilobytes and changes only where a figure does."""

from html import escape

COLOURS = ("#c2410c", "#0e7490", "#64748b", "#4d7c0f")
_WIDTH, _LEFT, _RIGHT = 760, 250, 700
_BAR, _GAP = 13, 12


def _text(x, y, words, anchor="start", size=12):
    attributes = f' text-anchor="{anchor}"' * (anchor != "start") + f' font-size="{size}"' * (size != 12)
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(words)}</text>'


def _rectangle(x, y, width, height, colour):
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def _document(title, height, elements):
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    lines = [
        f'{head} font-family="sans-serif" font-size="12">',
        _rectangle(0, 0, _WIDTH, height, "#fff"),
        _text(_WIDTH / 2, 22, title, "middle", 14),
        *elements,
        "</svg>\n",
    ]
    return "\n".join(lines)


def speed_ups(title, groups):
    """Horizontal bars, with a line at 1. `groups` maps a label to the speed-up of each series."""
    series = list(dict.fromkeys(name for values in groups.values() for name in values))
    scale = (_RIGHT - _LEFT) / max(1, *(value for values in groups.values() for value in values.values()))
    bars, labels, top = [], [], 64
    for number, name in enumerate(series):
        x = _LEFT + number * (_RIGHT - _LEFT) / len(series)
        labels += [_rectangle(x, 38, 10, 10, COLOURS[number]), _text(x + 15, 47, name)]
    y = top
    for label, values in groups.items():
        labels.append(_text(_LEFT - 8, y + len(values) * _BAR / 2 + 3, label, "end"))
        for name, value in values.items():
            bars.append(_rectangle(_LEFT, y, value * scale, _BAR - 2, COLOURS[series.index(name)]))
            # Past the line, so that it never crosses a figure.
            labels.append(_text(_LEFT + max(value, 1) * scale + 5, y + _BAR - 4, f"{value:.2f}x", size=10))
            y += _BAR
        y += _GAP
    line = f'<path d="M{_LEFT + scale:.0f} {top - 5}V{y - 4}" stroke="#000" stroke-dasharray="3"/>'
    return _document(title, y + 20, [*bars, line, *labels, _text(_LEFT + scale, y + 9, "equal speed", "middle", 10)])


def timelines(title, panels):
    """`panels` maps a heading to its lanes, and a lane to the spans, in milliseconds, for which it is busy."""
    end = max(stop for lanes in panels.values() for spans in lanes.values() for _, stop in spans)
    left, elements, y = 150, [], 36
    scale = (_WIDTH - 20 - left) / end
    for heading, lanes in panels.items():
        elements.append(_text(left, y + 12, heading))
        y += 20
        for colour, (lane, spans) in zip(COLOURS, lanes.items(), strict=True):
            runs = "".join(f"M{left + start} {y + 7}h{stop - start}" for start, stop in _pixel_runs(spans, scale))
            elements += [
                _text(left - 8, y + 11, lane, "end"),
                f'<path d="{runs}" stroke="{colour}" stroke-width="14"/>',
            ]
            y += 18
        y += 6
    ticks = range(0, int(end) + 1, 100 * (1 + int(end) // 1200))
    elements += [_text(left + ms * scale, y + 10, f"{ms} ms", "middle", 10) for ms in ticks]
    return _document(title, y + 20, elements)


def _pixel_runs(spans, scale):
    runs = []
    for start, stop in ((max(round(start * scale), 0), round(stop * scale)) for start, stop in spans):
        if runs and start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], stop)
        elif stop > start:
            runs.append([start, stop])
    return runs
