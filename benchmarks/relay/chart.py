"""The README's chart: the medians of four figures, as bars on linear scales."""

from statistics import median

from benchmarks.relay.report import number

PANELS = {
    "tokens/s": "Tokens per second (more is better)",
    "round trip, ms": "Round trip, ms (less is better)",
    "paced: CPU per token, µs": "CPU per paced token, µs (less is better)",
    "16 MiB tensor, ms": "16 MiB tensor, ms (less is better)",
}
BARS = {
    "stagemesh": ("stagemesh", "#1f6feb"),
    "stagemesh-grpc": ("stagemesh, all gRPC", "#79b0ff"),
    "ring": ("bare gRPC ring", "#c4cad1"),
    "triton": ("Triton", "#7d8590"),
    "ray": ("Ray Serve", "#7d8590"),
    "sglang": ("SGLang-Omni", "#7d8590"),
}
WIDTH, HEIGHT, ROW, LABEL, LONGEST = 390, 160, 20, 140, 180


def draw(results):
    """SVG, or nothing when none of the four was measured."""
    figures = [figure for figure in PANELS if figure in results]
    parts = []
    for place, figure in enumerate(figures):
        left, top = place % 2 * WIDTH, place // 2 * HEIGHT + 24
        medians = {name: median(values) for name, values in results[figure].items()}
        parts.append(f'<text x="{left + 12}" y="{top}" font-weight="bold">{PANELS[figure]}</text>')
        for row, (name, value) in enumerate(medians.items(), 1):
            (label, colour), x, y = BARS[name], left + LABEL, top + row * ROW
            length = max(1, round(LONGEST * value / max(medians.values())))
            parts.append(
                f'<text x="{x - 6}" y="{y}" text-anchor="end">{label}</text>'
                f'<rect x="{x}" y="{y - 11}" width="{length}" height="14" fill="{colour}"/>'
                f'<text x="{x + length + 5}" y="{y}">{number(value)}</text>'
            )
    size = f'width="{2 * WIDTH}" height="{(len(figures) + 1) // 2 * HEIGHT}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return (
        "\n".join([head, f'<rect {size} rx="6" fill="#fff"/>', *parts, "</svg>\n"]) if parts else ""
    )
