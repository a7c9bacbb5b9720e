"""`jaxinfer bench`."""

from pathlib import Path
from typing import TYPE_CHECKING

from jaxinfer.bench.workloads import BenchSettings
from jaxinfer.cli.engine_flags import EngineFlags
from jaxinfer.cli.terminal import printable, require_room_for_report, write_report

if TYPE_CHECKING:
    from jaxinfer.bench.measure import Result

FORMAT_VERSION = 1
FLAGS = EngineFlags("bench", "Measure throughput and latency.", BenchSettings)
_HEADINGS = ("output tokens/s", "first token, ms", "each later token, ms")


def main(arguments: list[str]) -> None:
    config, values = FLAGS.read(arguments)
    settings = BenchSettings(**values)
    output = Path(settings.output_json).expanduser() if settings.output_json else None
    profile = Path(settings.profile).expanduser() if settings.profile else None
    if output:
        require_room_for_report(output, "bench")
    if profile:
        profile.mkdir(parents=True, exist_ok=True)

    from jaxinfer.bench.measure import Bench

    run = Bench(config, settings)
    stats = run.llm.stats()
    bandwidth, flops = run.ceilings
    print(
        f"{len(stats.devices)} x {stats.devices[0]}: {bandwidth / 1e9:,.1f} GB/s and "
        f"{flops / 1e9:,.0f} GFLOP/s each, as measured; {run.llm.config.dtype}, attention on "
        f"{stats.attention_backend}\n"
    )
    print(f"{'work':14}" + "".join(f"{heading:>22}{'limit':>12}" for heading in _HEADINGS))
    results = []
    for result in run.results():
        print(_line(result), flush=True)
        results.append(
            {
                "work": result.work,
                "measured": result.measured._asdict(),
                "limit": result.limit._asdict(),
                "rounds": [figures._asdict() for figures in result.rounds],
            }
        )
    if output:
        report = {
            "devices": stats.devices,
            "ceilings": run.ceilings._asdict(),
            "engine": run.llm.config.model_dump(mode="json"),
            "settings": settings.model_dump(),
            "results": results,
        }
        write_report(output, "bench", FORMAT_VERSION, report)
    if profile:
        run.trace(str(profile))
        print(printable(f"\nwrote a trace under {profile}; open it with XProf or Perfetto"))


def _line(result: "Result") -> str:
    line = f"{printable(result.work):14}"
    for measured, limit, unit in zip(result.measured, result.limit, (1, 1e3, 1e3), strict=True):
        if measured and limit:
            line += f"{_figure(unit * measured):>22}{_figure(unit * limit):>12}"
    return line


def _figure(value: float) -> str:
    return f"{value:,.1f}" if value >= 1 else f"{value:.2g}"
