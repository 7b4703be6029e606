"""Turns a run's results into tables and a chart."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Results = dict[str, dict[str, dict[str, Any]]]
REFERENCE = ("large", "small", "tokens", "jpeg")
TRAINERS = ("alone", "ResNet-18", "ResNet-50")


def _rate_rows(results: Results) -> Iterator[str]:
    yield (
        "| Workload | Loader | Rows/s | GB/s | Spread | Cores | CPU a batch, µs | PSS, GB | Without files "
        "| First batch, s | Check | Setting |"
    )
    yield "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|---|---|"
    for section, loaders in results.items():
        for name, row in loaders.items():
            if "spread" in row:
                pss = f"{row['pss_bytes'] / 1e9:.1f}" if "pss_bytes" in row else ""
                yield (
                    f"| {section} | {name} | {row['rows_per_s']:,.0f} | {row['bytes_per_s'] / 1e9:.2f} "
                    f"| {row['spread']:.0%} | {row['cores']:.1f} | {row['cpu_s_a_batch'] * 1e6:,.0f} | {pss} "
                    f"| {row['own_pss_bytes'] / 1e9:.1f} | {row['first_batch_s']:.2f} "
                    f"| {'right' if row['right'] else 'WRONG'} | {row.get('setting', '')} |"
                )


def _photographs(results: Results) -> dict[tuple[int, str], dict[str, float]]:
    """By cores and loader, the rate with each trainer."""
    rates: dict[tuple[int, str], dict[str, float]] = {}
    for row in results.get("photographs", {}).values():
        if row.get("right"):
            rates.setdefault((row["cpus"], row["loader"]), {})[row["trainer"]] = row["rows_per_s"]
    return rates


def _photograph_rows(results: Results) -> Iterator[str]:
    if rates := _photographs(results):
        yield from ("", f"| Cores | Images/s | {' | '.join(TRAINERS)} |", "|--:|---|--:|--:|--:|")
    for (cores, loader), row in rates.items():
        cells = (f"{row[trainer]:,.0f}" if trainer in row else "" for trainer in TRAINERS)
        yield f"| {cores} | {loader} | {' | '.join(cells)} |"


def _short_step_rows(results: Results) -> Iterator[str]:
    if rows := {name: row for name, row in results.get("short-steps", {}).items() if row.get("right")}:
        yield from (
            "",
            "| Step, batch | Resident, ms | Pinned copy, ms | loaderd, ms | With copy=False, ms |",
            "|---|--:|--:|--:|--:|",
        )
    for name, row in rows.items():
        cells = (f"{row[key] * 1e3:.3f}" for key in ("resident_s", "pinned_s", "fed_s", "lent_s"))
        yield f"| {name} | {' | '.join(cells)} |"


def _measures(results: Results) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each fails with KeyError where its trials were not run."""

    def ratio(section: str, first: str, second: str, key: str = "rows_per_s") -> Callable[[], str]:
        return lambda: f"{results[section][first][key] / results[section][second][key]:.2f} times"

    def text(section: str, name: str, pattern: str, **scales: float) -> Callable[[], str]:
        return lambda: pattern.format(*(results[section][name][key] * scale for key, scale in scales.items()))

    def pair(section: str, variant: str, key: str, pattern: str, scale: float) -> Callable[[], str]:
        def times() -> str:
            ours, stock = (
                results[section][name + variant][key] * scale for name in ("loaderd", "DataLoader")
            )
            return pattern.format(ours, stock, stock / ours)

        return times

    def share(name: str) -> Callable[[], str]:
        return lambda: (
            f"{results['large'][name]['bytes_per_s'] / results['ceiling']['copies']['bytes_per_s']:.0%}"
        )

    yield "The ceiling", text("ceiling", "copies", "{:.1f} GB/s", bytes_per_s=1e-9)
    yield "large, share of the ceiling", share("loaderd")
    yield "large, staged, share of the ceiling", share("loaderd, staged")
    yield (
        "large, consumer copies, against staged",
        ratio("large", "loaderd, consumer copies", "loaderd, staged"),
    )
    yield (
        "large, consumer copies: the daemon has loaded the GPU's driver",
        lambda: "YES" if results["large"]["loaderd, consumer copies"]["daemon_loaded_driver"] else "no",
    )
    for section in ("table", "table-4-cores"):
        yield (
            f"{section}, ids on the GPU, against a gather kernel",
            ratio(section, "loaderd, ids on the GPU", "gather kernel"),
        )
    for section in (*REFERENCE, "small-4-cores", "python-large", "python-jpeg", "table", "table-4-cores"):
        for peer in ("DataLoader", "hand-tuned", "SPDL", "index_select", "index_select, overlapped"):
            yield f"{section}, against {peer}", ratio(section, "loaderd", peer)
    for section in (section for section in results if section.startswith("drop-in")):
        for variant in ("", ", no workers", ", no device"):
            yield (
                f"{section}{variant}, against DataLoader",
                pair(section, variant, "batch_s", "{0:,.0f} against {1:,.0f} µs a batch: {2:.2f} times", 1e6),
            )
    for variant in (", new workers", ", persistent workers"):
        yield (
            f"From iter() to a later epoch's first batch{variant}",
            pair("drop-in-numbers", variant, "start_s", "{0:.1f} against {1:.1f} ms", 1e3),
        )
    for source in ("Megatron", "Parquet"):
        yield (
            f"A million documents from {source}: how full the packs are, first open, and from the cache",
            text("packing", source, "{:.2%}, {:.2f} s and {:.3f} s", full=1, first_s=1, cached_s=1),
        )
    for model in ("ResNet-50", "ResNet-50, consumer copies", "GPT"):
        yield (
            f"{model} step: fed from files, and resident",
            text("training", model, "{:.2f} and {:.2f} ms", fed_s=1e3, resident_s=1e3),
        )
    for name in ("shuffled", "blocks"):
        yield (
            f"Resuming a mix of 100 parts, {name}: at position 0, and at 10^12",
            text("mix-resume", name, "{:.1f} and {:.1f} ms", start_s=1e3, far_s=1e3),
        )
    yield (
        "Token lists from Parquet, against datasets streaming",
        ratio("parquet-tokens", "loaderd", "DataLoader"),
    )
    yield "Token lists from Parquet, against pyarrow's scan", ratio("parquet-tokens", "loaderd", "pyarrow")
    yield (
        "Padded batches from a saved dataset, against DataLoader",
        ratio("saved-dataset", "loaderd", "DataLoader"),
    )
    yield "JPEGs in Parquet, against the same in a tar", ratio("parquet-jpegs", "parquet", "tar")
    yield (
        "A direct and a staged stream on one link",
        text("routes", "together", "{:.1f} and {:.1f} GB/s", large_bytes_per_s=1e-9, small_bytes_per_s=1e-9),
    )
    yield "Eight ranks together, against one", ratio("sharing", "eight ranks", "one rank")
    yield "The slowest rank, of its fair share", text("sharing", "eight ranks", "{:.0%}", least_fair_share=1)
    yield (
        "Their PSS without files, against eight DataLoaders",
        ratio("sharing", "eight ranks", "eight DataLoaders", "own_pss_bytes"),
    )
    yield (
        "Their PSS, against eight DataLoaders",
        ratio("sharing", "eight ranks", "eight DataLoaders", "pss_bytes"),
    )
    yield (
        "Step across an epoch boundary (median), and the others' 99th percentile",
        text("latency", "epoch boundary", "{:.0f} and {:.0f} µs", boundary_s=1e6, others_p99_s=1e6),
    )
    yield (
        "First batch of small: warm daemon, and cold",
        text("latency", "first batch", "{:.3f} and {:.2f} s", warm_s=1, cold_s=1),
    )
    yield (
        "next() with a batch of tokens ready: default, and copy=False",
        text("latency", "next()", "{:.0f} and {:.0f} µs", default_s=1e6, lent_s=1e6),
    )
    yield (
        "small on two cores without a GPU, against np.take",
        ratio("two-cores", "loaderd, copy=False", "np.take"),
    )
    yield (
        "Longest wait of a 2 ms step while a neighbour opens and runs large",
        text("latency", "neighbour", "{:.1f} ms", longest_wait_s=1e3),
    )
    yield (
        "Wake-ups a batch of tokens, over all threads",
        text("tokens", "loaderd", "{:.1f}", wake_ups_a_batch=1),
    )
    yield (
        "The daemon's CPU time a row from 10,000 files, against one",
        ratio("shards", "10,000 files", "one file", "background_cpu_s_a_batch"),
    )
    yield "Ten times the samples: rate", ratio("growth", "all", "a tenth")
    yield (
        "Ten times the samples: the daemon's private memory",
        ratio("growth", "all", "a tenth", "daemon_private_bytes"),
    )


def tables(results: Results) -> str:
    lines = [
        *_rate_rows(results),
        *_photograph_rows(results),
        *_short_step_rows(results),
        "",
        "| Measure | Result |",
        "|---|--:|",
    ]
    for name, value in _measures(results):
        try:
            lines.append(f"| {name} | {value()} |")
        except KeyError:
            continue
    return "\n".join(lines) + "\n"


Panel = tuple[str, str, dict[str, float]]  # A title, a unit, and each loader's rate.


def _array_panels(results: Results) -> Iterator[Panel]:
    for section in ("large", "small", "tokens"):
        rows = results.get(section, {}).items()
        rates = {name: row["bytes_per_s"] / 1e9 for name, row in rows if "spread" in row and "," not in name}
        if rates:
            yield section, "GB/s", rates


def _photograph_panels(results: Results) -> Iterator[Panel]:
    rates = _photographs(results)
    cores = max((cores for cores, _ in rates), default=0)
    for trainer in TRAINERS:
        rows = {
            name: row[trainer] / 1e3
            for (cpus, name), row in rates.items()
            if cpus == cores and trainer in row
        }
        if rows:
            title = "photographs" if trainer == "alone" else f"feeding {trainer}"
            yield (
                title,
                "thousand images/s",
                dict(sorted(rows.items(), key=lambda row: "loaderd" not in row[0])),
            )


def chart(results: Results, title: str, path: Path) -> None:
    """Draws nothing if none of its workloads was run."""
    from matplotlib.figure import Figure

    lines = [line for line in (list(_array_panels(results)), list(_photograph_panels(results))) if line]
    if not lines:
        return
    figure = Figure(figsize=(12, 2.4 * len(lines)), layout="constrained", facecolor="white")
    figure.suptitle(title, fontsize=10)
    for row, line in enumerate(lines):
        for column, (name, unit, rates) in enumerate(line):
            axes = figure.add_subplot(len(lines), 3, 3 * row + column + 1)
            colours = ["#1f6feb" if loader.startswith("loaderd") else "#9aa4af" for loader in rates]
            bars = axes.barh(list(rates), list(rates.values()), color=colours)
            axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
            axes.set(title=name, xlabel=unit, xticks=[], xmargin=0.2)
            axes.invert_yaxis()
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=130)
