"""Format results as Markdown tables and as a chart."""

import re

from benchmarks.harness import FEEDLINE

# Hardware limits and baselines. They are not alternative libraries, so the chart excludes them.
REFERENCE_CONTENDERS = {
    "sequential copy",
    "numpy.take",
    "the casts alone",
    "one file",
    "a torch epoch",
    "pinned copy",
    "one fixed batch",
    "one thread",
}


def format_quantity(value, units):
    """Format `value` to three significant digits. `units` lists (scale, suffix) pairs by descending scale."""
    scale, suffix = next((unit for unit in units if value >= unit[0]), units[-1])
    return f"{float(f'{value / scale:.3g}'):g}{suffix}"


def format_duration(seconds):
    return format_quantity(seconds, [(1, " s"), (1e-3, " ms"), (1e-6, " µs")])


def format_measurement(result, library):
    """Format the best throughput of `library`, or its best latency if `result.item_count` is None."""
    seconds = result.get_best_seconds(library)
    if result.item_count is None:
        return format_duration(seconds)
    return format_quantity(result.item_count / seconds, [(1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")])


def format_ratio(ratio):
    return f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.1f}x" if ratio >= 3 else f"{ratio:.2f}x"


def format_row(result):
    peer_lines = []
    for peer in result.list_peers():
        speedup, target = result.compute_speedup(peer), result.target_ratios.get(peer)
        target_status = "" if target is None else f" (target {target:.2g}x{'' if speedup >= target else ', MISSED'})"
        peer_lines.append(f"{peer} {format_measurement(result, peer)}: **{format_ratio(speedup)}**{target_status}")
    unit_suffix = "" if result.item_count is None else f" {result.unit}/s"
    return [result.title, format_measurement(result, FEEDLINE) + unit_suffix, "<br>".join(peer_lines)]


def format_table(rows):
    header, *body = rows
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *body))


def replace_section(page_path, section_name, text):
    """Replace the text between the HTML comments that delimit `section_name` in `page_path`."""
    pattern = re.compile(rf"(<!-- {section_name} -->\n).*?(<!-- /{section_name} -->)", re.DOTALL)
    page_path.write_text(pattern.sub(lambda match: match[1] + text + match[2], page_path.read_text()))


def write_chart(results, output_path):
    """Plot the speedup over the fastest peer, for each result that has a target ratio above 1."""
    from matplotlib import pyplot, ticker

    bars = []
    for result in results:
        peers = [peer for peer in result.list_peers() if peer not in REFERENCE_CONTENDERS]
        if peers and max(result.target_ratios.values(), default=0) > 1:
            bars.append((result.title, *min((result.compute_speedup(peer), peer) for peer in peers)))
    titles, ratios, fastest_peers = zip(*bars[::-1])
    pyplot.rcParams.update({"svg.hashsalt": "feedline", "svg.fonttype": "none", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(9, 0.28 * len(bars) + 0.8), layout="constrained")
    left_edges, widths = [min(ratio, 1) for ratio in ratios], [abs(ratio - 1) for ratio in ratios]
    colors = ["#2a6f97" if ratio >= 1 else "#bc4749" for ratio in ratios]
    labels = [f"{format_ratio(ratio)} {peer}" for ratio, peer in zip(ratios, fastest_peers)]
    axes.bar_label(axes.barh(titles, widths, left=left_edges, color=colors), labels, padding=3)
    axes.set(xscale="log", xlim=(min(left_edges), 8 * max(ratios)), xlabel="feedline's speed over the fastest peer's")
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.01)
    figure.savefig(output_path, metadata={"Date": None})
