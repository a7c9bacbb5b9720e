"""What `jaxinfer run --dry-run` prints."""

from statistics import median_low

from jaxinfer.cli.terminal import printable
from jaxinfer.experiments.config_file import Plan
from jaxinfer.experiments.dry_run import DryRun, ShownRow, dry_run
from jaxinfer.experiments.report import label_of

SHOWN_CHARACTERS = 8000


def print_dry_runs(plan: Plan) -> None:
    """Shows every run of the plan, and then fails if one of them would."""
    refusals = []
    for number, planned in enumerate(plan.points, start=1):
        if plan.sweep_folder:
            print(printable(f"=== run {number} of {len(plan.points)}: {label_of(planned.choices)}"))
        result = dry_run(planned.config)
        for row in result.shown:
            _print_row(row)
        _print_totals(result)
        if result.refused.count:
            refusals.append(result.refused.first)
    if refusals:
        raise ValueError(f"the run would be refused: {refusals[0]}")


def _print_row(row: ShownRow) -> None:
    prompt = row.prompt
    if (left_out := len(prompt) - SHOWN_CHARACTERS) > 0:
        half = SHOWN_CHARACTERS // 2
        prompt = f"{prompt[:half]}\n[... {left_out:,} characters ...]\n{prompt[-half:]}"
    lines = [f"--- row {row.id}: {row.num_tokens:,} tokens", prompt]
    if row.continuations:
        lines.append(f"--- choices: {' | '.join(map(repr, row.continuations))}")
    lines.append(f"--- reference: {' | '.join(map(str, row.references or ['(none)']))}\n")
    print(printable("\n".join(lines)))


def _print_totals(result: DryRun) -> None:
    lines = [f"{result.rows:,} rows; max_model_len is {result.max_model_len:,}"]
    if lengths := result.lengths:
        lines.append(
            f"prompt tokens: {min(lengths):,} to {max(lengths):,}, median {median_low(lengths):,}, "
            f"{sum(lengths):,} in all"
        )
    problems = {
        "cannot run": result.refused,
        "would lose their middle": result.truncated,
        "leave too little room for the output": result.cramped,
    }
    lines += [
        f"{problem.count:,} of {result.rows:,} prompts {trouble}; the first is {problem.first}"
        for trouble, problem in problems.items()
        if problem.count
    ] or ["every prompt fits"]
    lines += [f"warning: {warning}" for warning in result.warnings]
    print(printable("\n".join(lines)), end="\n\n", flush=True)
