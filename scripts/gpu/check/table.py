"""The table of goals in docs/performance.md, with a column for each card and JAX version."""

from typing import NamedTuple

from scripts.gpu.check.parts import PARTS
from scripts.gpu.check.results import Machine, Results


class Line(NamedTuple):
    """One goal in the table, and where its figures come from."""

    work: str
    goal: str
    part: str
    tag: str  # The part's rows whose "goal" is this fill the cell.
    template: str  # It formats each such row.


LINES = [
    Line(
        "Paged decode, 32k context, 1 / 16 sequences",
        "85% of copy bandwidth",
        "attention-speed",
        "decode",
        "{of_copy_bandwidth:.0%}",
    ),
    Line(
        "Causal prefill, 16k", "0.9 times cuDNN", "attention-speed", "prefill", "{times_cudnn:.2f}"
    ),
    Line(
        "Sparse prefill attention, 128k, with its index",
        "3 times dense cuDNN",
        "sparse-speed",
        "sparse",
        "{times_cudnn:.2f}",
    ),
    Line(
        "W4A16, 1 / 16 rows",
        "2.5 times the bf16 matmul",
        "product-speed",
        "w4a16",
        "{times_bf16:.2f}",
    ),
    Line(
        "Llama-3.1-8B decode, one sequence",
        "80% of the bandwidth limit",
        "engine-speed",
        "one sequence",
        "{of_bandwidth_limit:.0%}",
    ),
    Line(
        "Llama-3.1-8B offline, 1,000 chat requests",
        "16,000 tokens a second",
        "offline",
        "offline",
        "{output_tokens/s:,.0f} of output, {all_tokens/s:,.0f} with prompts",
    ),
    Line(
        "Llama-3.1-8B decode, 256 sequences of 1k, greedy / top-p",
        "",
        "engine-speed",
        "full batch",
        "{ms:.1f} ms",
    ),
    Line(
        "Llama-3.1-8B, one 64k decode beside a 200-token prompt",
        "",
        "mixed-batch",
        "mixed",
        "{ms:.1f} ms",
    ),
    Line(
        "Llama-3.1-8B deterministic decode, 1 / 32 sequences",
        "",
        "deterministic",
        "decode",
        "{ms:.1f} ms",
    ),
    Line("Qwen3-30B-A3B decode, 1 / 32 / 256 sequences", "", "experts", "decode", "{ms:.1f} ms"),
]
NOT_MEASURED = "not yet"


def markdown_table(results: Results) -> str:
    machines = results.machines
    size = ", TOY SIZES" if results.toy else ""
    headings = [f"{machine.card}, JAX {machine.jax}{size}" for machine in machines] or ["Measured"]
    rows = [["Work", "Goal on an H100", *headings]]
    for line in LINES:
        cells = [_cell(results, machine, line) for machine in machines] or [NOT_MEASURED]
        rows.append([line.work, line.goal, *cells])
    cells = [_checks_cell(results, machine) for machine in machines] or [NOT_MEASURED]
    rows.append(["Checks of the kernels and the engine", "All pass", *cells])
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def _cell(results: Results, machine: Machine, line: Line) -> str:
    """Only a part that passed gives figures. One that fell back to XLA, for example, does not."""
    result = results.get(machine, line.part)
    if result is None or result.status != "passed":
        return result.status if result else NOT_MEASURED
    rows = [row for row in result.rows if row.get("goal") == line.tag]
    try:
        return " / ".join(line.template.format_map(row) for row in rows)
    except KeyError as figure:
        return f"no figure {figure}"


def _checks_cell(results: Results, machine: Machine) -> str:
    checks = [results.get(machine, name) for name, part in PARTS.items() if not part.is_timed]
    num_passed = sum(result.status == "passed" for result in checks if result)
    failed = [f"`{result.part}`" for result in checks if result and result.status == "failed"]
    summary = f"{num_passed} of {len(checks)} passed"
    return f"{summary}; failed: {', '.join(failed)}" if failed else summary
