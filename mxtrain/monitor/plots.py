"""Line plots and histograms as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

Line = Sequence[tuple[float, float]]


def number(value: float) -> str:
    text = f"{value:.1e}" if 0 < abs(value) < 0.001 else f"{value:.3g}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def plot(lines: Sequence[tuple[str, Line]], log: bool = False, small: bool = False, ends: Sequence[str] = ()) -> str:
    """Draw each (CSS class, line). A red tick marks NaN or infinity. `ends` label the x axis in place of numbers."""
    width, height, left, bottom = (230, 44, 50, 5) if small else (340, 170, 50, 20)
    points = [point for _, line in lines for point in line]
    if not points:
        return ""
    first, last = min(x for x, _ in points), max(x for x, _ in points)
    heights = [y for _, y in points if math.isfinite(y)]
    log = log and any(y > 0 for y in heights)
    heights = [math.log10(y) for y in heights if y > 0] if log else heights
    low, high = min(heights, default=0), max(heights, default=0)

    def place(x: float, y: float) -> tuple[float, float]:
        y = (math.log10(y) if y > 0 else low) if log else y
        across = (x - first) / (last - first) if last > first else 0.5
        up = (y / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5
        return left + across * (width - left - 5), height - bottom - up * (height - bottom - 6)

    parts = []
    for level in dict.fromkeys([low, high] if small else [low, low / 2 + high / 2, high]) if heights else ():
        value = 10 ** min(level, 308) if log else level
        y = place(first, value)[1]
        parts += [f'<path class="grid" d="M{left} {y:.0f}H{width}"/>', _text(left - 5, y + 3, "end", number(value))]
    if not small:
        labels = ends or [f"step {first:.0f}", f"{last:.0f}"]
        parts += [_text(left, height - 3, "start", labels[0]), _text(width, height - 3, "end", labels[1])]
    for style, line in lines:
        good = [place(x, y) for x, y in line if math.isfinite(y)]
        parts.append(f'<polyline class="{style}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in good)}"/>')
        if len(good) <= (1 if small else 20):
            parts += [f'<circle class="{style}" cx="{x:.1f}" cy="{y:.1f}" r="1.5"/>' for x, y in good]
    ticks = {round(place(x, 1)[0]) for x, y in points if not math.isfinite(y)}
    parts += [f'<path class="bad" d="M{x} 3V{height - bottom}"/>' for x in sorted(ticks)]
    return f'<svg viewBox="0 0 {width} {height}" width="{width}" role="img">{"".join(parts)}</svg>'


def bars(counts: Sequence[int]) -> str:
    tallest = max(counts) or 1
    path = "".join(f"M{x} 40v{-38 * count / tallest:.1f}h1V40z" for x, count in enumerate(counts))
    size = f'viewBox="0 0 {len(counts)} 40" width="90" height="36" preserveAspectRatio="none"'
    return f'<svg {size} role="img"><path class="bars" d="{path}"/></svg>'
