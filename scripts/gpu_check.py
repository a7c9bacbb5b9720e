"""Checks and times the kernels and the engine on a GPU. It needs no installation or download.

A run takes the most valuable parts that fit into its time, and a later run takes the rest. Results
collect in one file, under their card and JAX version, and are printed as a Markdown table.
"""

import argparse
import signal
import sys
from collections.abc import Iterable
from pathlib import Path

# The checkout need not be installed, and a script has only its own folder on the path.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.gpu.check.parts import GROUPS, PARTS
from scripts.gpu.check.results import Results
from scripts.gpu.check.running import describe_machine, run_parts
from scripts.gpu.check.table import markdown_table

RUN_SECONDS = 560  # This stays under ten minutes, with time to spare for starting and writing.


def with_times(names: Iterable[str]) -> str:
    """Lists the parts, each with the time that must be left for it to start."""
    return ", ".join(f"{name} ({PARTS[name].seconds} s)" for name in names)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"by default, those that have not passed: {with_times(PARTS)}")
    add("--output", type=Path, help="read if it exists, and added to; by default gpu-check.json")
    add("--merge", type=Path, nargs="+", default=[], metavar="FILE", help="other runs' results")
    add("--table", action="store_true", help="only merge, and print the table; needs no GPU")
    add("--seconds", type=float, default=RUN_SECONDS, help="for the whole run")
    add("--part-seconds", type=float, help="for each part, in place of its usual limit")
    add("--toy", action="store_true", help="tiny sizes, for a CPU; writes gpu-check-toy.json")
    options = parser.parse_args()
    options.parts = [part for name in options.parts for part in GROUPS.get(name, [name])]
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {min(unknown)!r}; choose from {', '.join(PARTS)}")
    return options


def run(options: argparse.Namespace, results: Results) -> list[str]:
    """Run the parts that fit, and return the names of those that failed."""
    machine = describe_machine(options.toy)
    names = list(dict.fromkeys(options.parts)) or results.still_to_run(PARTS, machine)
    parts = {name: PARTS[name] for name in names}
    ended = run_parts(parts, machine, results, options.seconds, options.part_seconds)
    statuses = {result.part: result.status for result in ended}
    if left := [name for name in names if statuses.get(name) not in ("passed", "failed")]:
        print(f"\nLeft for a later run, or one with more --seconds: {with_times(left)}")
    return [name for name, status in statuses.items() if status == "failed"]


def main() -> None:
    options = parse_arguments()
    output = options.output or Path("gpu-check-toy.json" if options.toy else "gpu-check.json")
    if options.table and not (output.exists() or options.merge):
        sys.exit(f"there is no {output} to make a table of")
    try:
        results = Results(output, options.toy, options.merge)
        failed = [] if options.table else run(options, results)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(f"interrupted; the parts that had ended are in {output}")
    print(f"\n{markdown_table(results)}")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
