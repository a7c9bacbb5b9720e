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
    Line("W4A16, 1 / 16 rows", "3 times bf16 cuBLAS", "product-speed", "w4a16", "{times_bf16:.2f}"),
    Line(
        "FP8 weights, 1 / 16 rows",
        "1.7 times bf16 cuBLAS",
        "product-speed",
        "fp8",
        "{times_bf16:.2f}",
    ),
    Line(
        "int4 / int8 / FP8 / MXFP4 weights, 8,192 rows",
        "",
        "product-speed",
        "prefill",
        "{times_bf16:.2f} times cuBLAS",
    ),
    Line(
        "Batch-invariant bf16 matmul, 16 / 256 / 8,192 rows",
        "",
        "product-speed",
        "invariant",
        "{times_bf16:.2f} times cuBLAS",
    ),
    Line(
        "Expert decode, 1 / 32 / 256 tokens (with sorting and combining)",
        "85% of copy bandwidth",
        "expert-speed",
        "decode",
        "{of_copy_bandwidth:.0%} ({layer_of_copy_bandwidth:.0%})",
    ),
    Line(
        "Expert prefill, 8,192 tokens, `gate_up` / `down`",
        "0.9 times cuBLAS",
        "expert-speed",
        "prefill",
        "{times_cublas:.2f}",
    ),
    Line(
        "The same, against JAX's `ragged_dot_mgpu`",
        "",
        "ragged-dot",
        "prefill",
        "{times_ragged_dot:.2f} times",
    ),
    Line(
        "Gated delta decode, 1 / 32 / 256 sequences",
        "85% of copy bandwidth",
        "gated-delta-speed",
        "decode",
        "{of_copy_bandwidth:.0%}",
    ),
    Line(
        "Gated delta prefill, 64 / 512 / 8,192 tokens, chunked (stepwise)",
        "",
        "gated-delta-speed",
        "prefill",
        "{ms:.2f} ms ({stepwise_ms:.2f})",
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
        "Under 10% more time than the default",
        "deterministic",
        "decode",
        "{extra_time:+.0%} ({ms:.1f} ms)",
    ),
    Line(
        "Llama-3.1-8B deterministic prefill, 8,192 tokens",
        "Under 10% more time than the default",
        "deterministic",
        "prefill",
        "{extra_time:+.0%} ({ms:.0f} ms)",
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
    if reasons := [row["no_baseline"] for row in rows if "no_baseline" in row]:
        return f"no baseline: {reasons[0]}"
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
