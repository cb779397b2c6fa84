"""A comparison as one HTML file, which needs neither a network nor scripts."""

from __future__ import annotations

import linecache
import math
from collections.abc import Iterable, Sequence
from html import escape

from samestep.compat_tests.comparing.results import BackendOutcome
from samestep.compat_tests.comparing.wording import describe, details

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_WIDTH, _HEIGHT, _LEFT, _PAD = 760, 220, 64, 24
_MOST_COLUMNS = 60
#: Up to each share of the allowed distance, a cell's color and the legend's words.
_SHADES = (
    (0, "#f1f3f5", "the same"),
    (0.1, "#d4e7f4", "under a tenth"),
    (1, "#7fb6dc", "inside"),
    (10, "#f6b26b", "outside"),
    (1000, "#d55e00", "over 10 times"),
    (math.inf, "#7a2100", "over 1,000 times"),
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
  max-width: 820px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.4em } h2 { font-size: 1.15em; margin-top: 2em }
table { border-collapse: collapse } th, td { text-align: left; vertical-align: top }
.rows :is(th, td) { padding: .3em 1em .3em 0; border-bottom: 1px solid #dde1e6 }
.rows :is(th, td):not(:last-child) { white-space: nowrap }
.good { color: #00714f } .bad { color: #b33c00; font-weight: 600 }
.box { border-left: 4px solid #d55e00; background: #fdf3ec; padding: .4em 1em; margin: 1em 0 }
pre { margin: .4em 0; white-space: pre-wrap } p { margin: .4em 0 }
svg { width: 100% } svg text { font-size: 12px; fill: #57606a }
.map { width: 100%; table-layout: fixed; font-size: 12px }
.map th { font-weight: 400 } .map th:first-child { width: 32% }
.map td { border: 1px solid #fff } .key { white-space: nowrap; margin-right: 1em }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
"""


def render(title: str, outcomes: Sequence[BackendOutcome]) -> str:
    """Everything that comes from the job is escaped."""
    colors = {o.backend: _COLORS[n % len(_COLORS)] for n, o in enumerate(outcomes)}
    parts = [f"<h1>samestep compare: {escape(title)}</h1>", _rows(outcomes)]
    parts += map(_culprit, outcomes)
    if losses := {o.backend: o.losses for o in outcomes if any(map(math.isfinite, o.losses))}:
        parts += ["<h2>Loss</h2>", _chart(losses, colors, "Loss by step", is_share=False)]
    if shares := {o.backend: o.shares for o in outcomes if o.shares}:
        parts += [
            "<h2>Distance from the reference</h2>",
            "<p>Each step's worst tensor, as a multiple of how far it may be. "
            "The shaded band is what is allowed.</p>",
            _chart(shares, colors, "Distance by step", is_share=True),
        ]
    parts += [_layers(o) for o in outcomes if o.layers]
    parts += [_findings(o) for o in outcomes if o.findings or o.notes]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        "style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{_STYLE}</style><body>"
        + "\n".join(parts)
        + "</html>"
    )


def _rows(outcomes: Sequence[BackendOutcome]) -> str:
    rows = (
        f"<tr><td>{escape(o.backend)}<td>{escape(o.evidence)}"
        f'<td class="{"good" if o.is_good else "bad"}">{o.status}<td>{escape(details(o))}'
        for o in outcomes
    )
    return f'<table class="rows"><tr><th>Backend<th>Evidence<th>Result<th>{"".join(rows)}</table>'


def _culprit(outcome: BackendOutcome) -> str:
    if (culprit := outcome.culprit) is None:
        return ""
    what, *more = describe(culprit)
    code = linecache.getline(culprit.file or "", culprit.line or 0).strip()
    where = f"<pre>{escape(f'{culprit.file}:{culprit.line}')}\n    {escape(code)}</pre>"
    rest = "".join(f"<p>{escape(line)}</p>" for line in more)
    return (
        f'<div class="box"><p><b>{escape(what)}</b></p>{where if culprit.file else ""}{rest}</div>'
    )


def _findings(outcome: BackendOutcome) -> str:
    parts = [f"<h2>Findings and notes on {escape(outcome.backend)}</h2>"]
    parts += [
        f'<div class="box"><pre>{escape(str(found))}</pre></div>' for found in outcome.findings
    ]
    return "".join([*parts, *(f"<p>{escape(note)}</p>" for note in outcome.notes)])


def _keys(pairs: Iterable[tuple[str, str]]) -> str:
    keys = (f'<span class="key"><i style="background:{c}"></i>{escape(n)}</span>' for n, c in pairs)
    return f"<p>{' '.join(keys)}</p>"


def _chart(
    series: dict[str, list[float]], colors: dict[str, str], label: str, is_share: bool
) -> str:
    if is_share:
        series = {k: [math.log10(min(max(v, 1e-3), 1e9)) for v in s] for k, s in series.items()}
    finite = [value for values in series.values() for value in values if math.isfinite(value)]
    low, high = (-3, max(math.ceil(max(finite)), 1)) if is_share else (min(finite), max(finite))
    steps = max(map(len, series.values()))

    def x(step: int) -> float:
        return _LEFT + (step - 1) / max(steps - 1, 1) * (_WIDTH - _LEFT - _PAD)

    def y(value: float) -> float:
        return _HEIGHT - _PAD - (value - low) / (high - low or 1) * (_HEIGHT - 1.5 * _PAD)

    parts, ticks = (
        [],
        {low + (high - low) * n / 4: f"{low + (high - low) * n / 4:.3g}" for n in range(5)},
    )
    if is_share:
        size = f'width="{x(max(steps, 2)) - _LEFT}" height="{y(low) - y(0)}"'
        parts.append(f'<rect x="{_LEFT}" y="{y(0)}" {size} fill="#d4e7f4" opacity=".6"/>')
        powers = range(int(low), int(high) + 1, 1 + (high > 4) * 2)
        ticks = {power: f"{'≤' * (power == low)}{10.0**power:g}×" for power in powers}
    for value, text in ticks.items():
        parts.append(f'<path d="M{_LEFT} {y(value):.1f}H{_WIDTH - _PAD}" stroke="#dde1e6"/>')
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y(value) + 4:.1f}" text-anchor="end">{text}</text>'
        )
    for step in range(1, steps + 1, math.ceil(steps / 10)):
        text = f"step {step}" if step == 1 else str(step)
        parts.append(
            f'<text x="{x(step):.1f}" y="{_HEIGHT - 4}" text-anchor="middle">{text}</text>'
        )
    for number, (name, values) in enumerate(series.items()):
        points = [
            (f"{x(n):.1f}", f"{y(v):.1f}") for n, v in enumerate(values, 1) if math.isfinite(v)
        ]
        # Curves that agree lie on each other, so the first is broad.
        stroke = f'stroke="{colors[name]}" stroke-width="{2 if number or is_share else 6}"'
        parts.append(f'<polyline points="{" ".join(map(",".join, points))}" fill="none" {stroke}/>')
        dots = (f'<circle cx="{a}" cy="{b}" r="3" fill="{colors[name]}"/>' for a, b in points)
        parts += dots if steps <= _MOST_COLUMNS else ()
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">'
    return f"{svg}{''.join(parts)}</svg>{_keys((name, colors[name]) for name in series)}"


def _layers(outcome: BackendOutcome) -> str:
    steps = len(outcome.shares)
    starts = range(0, steps, stride := math.ceil(steps / _MOST_COLUMNS))
    every = math.ceil(len(starts) / 10)
    labels = (
        f'<th colspan="{min(every, len(starts) - n)}">{starts[n] + 1}'
        for n in range(0, len(starts), every)
    )
    rows = [f"<tr><th>step{''.join(labels)}"]
    for name, shares in outcome.layers.items():
        worst = [max(shares[start : start + stride]) for start in starts]
        colors = (next(color for most, color, _ in _SHADES if share <= most) for share in worst)
        cells = (
            f'<td style="background:{c}" title="{s:.2g}×">'
            for c, s in zip(colors, worst, strict=True)
        )
        rows.append(f"<tr><th>{escape(name)}{''.join(cells)}")
    return (
        f"<h2>{escape(outcome.backend)}, by layer and step</h2>"
        "<p>The worst of each layer's gradients, weights and state, against the band.</p>"
        f"{_keys((words, color) for _, color, words in _SHADES)}"
        f'<table class="map">{"".join(rows)}</table>'
    )
