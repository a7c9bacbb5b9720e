"""The benchmark that reaches into the engine's private parts still runs. Nothing is timed."""

from scripts.benchmarks import host
from scripts.benchmarks.instant_device import instant_device


def test_the_host_benchmark_takes_decode_steps(tiny_folder, monkeypatch):
    monkeypatch.setattr(host, "NUM_STEPS", 4)
    monkeypatch.setattr(host, "SAMPLED_IDS", (100, 200))
    monkeypatch.setattr("scripts.benchmarks.instant_device.SAMPLED_IDS", (100, 200))
    with instant_device() as counts:
        steps = host.start_decoding(str(tiny_folder), host.Case())
        counts.clear()
        steps()
    assert counts["programs"] == 2 * 4  # Each step launches the model and the sampler.
