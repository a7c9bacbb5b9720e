"""The manual's examples, with a small random model in place of the one that they name."""

import re
import shlex
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxinfer
from jaxinfer.cli.bench import FLAGS as BENCH_FLAGS
from jaxinfer.cli.calibrate import CalibrateArguments
from jaxinfer.cli.chat import ChatArguments
from jaxinfer.cli.compare import CompareArguments
from jaxinfer.cli.convert import ConvertArguments
from jaxinfer.cli.parser import parse
from jaxinfer.cli.run import RunArguments
from jaxinfer.cli.score import ScoreArguments
from jaxinfer.cli.serve import read_flags
from jaxinfer.cli.verify import read_arguments
from jaxinfer.config import EngineConfig
from jaxinfer.experiments.config_file import load_plan
from tests.support import models
from tests.support.adapters import save_adapter

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
# These need a server, hosts or a large model, so their settings are checked and no more.
NOT_RUN = ("distributed=", "llama-3.1-8b", "sparse_attention=", "speculative_config=")


def examples(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [
        pytest.param(text, id=f"{page.stem} {number}")
        for page in PAGES
        for number, text in enumerate(re.findall(pattern, page.read_text(), re.DOTALL | re.M))
        if "http://127.0.0.1:8000" not in text or language == "sh"  # The server's tests run those.
    ]


@pytest.mark.parametrize("text", examples("python"))
def test_python_examples(text, tiny_llm, tiny_model, tiny_folder, make_llm, monkeypatch, tmp_path):
    class Checked:
        def __init__(self, model, **settings):
            self.config = EngineConfig(model=model, **settings)

        def generate(self, *_):
            pass

    is_run = not any(word in text for word in NOT_RUN)
    monkeypatch.setattr(jaxinfer, "LLM", (lambda _, **kw: make_llm(**kw)) if is_run else Checked)
    given = {name: getattr(jaxinfer, name) for name in jaxinfer.__all__}
    given |= {"llm": tiny_llm, "model": tiny_folder, "host": 0, "tokens": np.arange(4)}
    if "adapter_folder" in text:
        given["adapter_folder"] = tmp_path
        save_adapter(tiny_model, tmp_path)
    exec(text, given | {"messages": [{"role": "user", "content": "Hi"}]})


@pytest.mark.parametrize("text", examples("yaml"))
def test_config_examples(text, tmp_path):
    engine = "" if "extends" in text or "engine:" in text else f"engine: {{model: {models.SMOL}}}\n"
    (tmp_path / "example.yaml").write_text(engine + text)
    assert load_plan(str(tmp_path / "example.yaml")).points


def parse_for_lm_eval(arguments):
    from lm_eval._cli import HarnessCLI

    with mock.patch("sys.argv", ["lm-eval", *arguments]):
        HarnessCLI().parse_args()


def parse_for_run(arguments):
    args = parse("run", RunArguments, arguments)
    load_plan(args.config, args.overrides)


PARSERS = {
    "run": parse_for_run,
    "score": partial(parse, "score", ScoreArguments),
    "chat": partial(parse, "chat", ChatArguments),
    "serve": read_flags,
    "bench": BENCH_FLAGS.read,
    "verify": read_arguments,
    "compare": partial(parse, "compare", CompareArguments),
    "calibrate": partial(parse, "calibrate", CalibrateArguments),
    "convert": partial(parse, "convert", ConvertArguments),
    "lm-eval": parse_for_lm_eval,
}


def is_understood(name, arguments):
    try:
        PARSERS[name](arguments)
    except (Exception, SystemExit) as error:
        print(name, arguments, repr(error))
        return False
    return True


@pytest.mark.parametrize("text", examples("sh"))
def test_commands_are_understood(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("extends: passkey")
    for line in re.findall(r"jaxinfer (\w[^'#\n]*)", text.replace("\\\n", "")):
        name, *arguments = shlex.split(line.replace("$SLURM_ARRAY_TASK_ID", "1"))
        assert is_understood(name, arguments)
        assert not is_understood(name, [*arguments, "--no-such-flag"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert anchor in ["", *anchors], f"{path}#{anchor}"


def test_the_example_sweep_makes_the_runs_that_its_table_lists(tmp_path):
    section = (ROOT / "docs/experiments.md").read_text().partition("### Sweeps")[2]
    (tmp_path / "grid.yaml").write_text(re.findall(r"```yaml\n(.*?)```", section, re.DOTALL)[0])
    configs = [run.config for run in load_plan(str(tmp_path / "grid.yaml")).points]
    listed = re.findall(r"^\| `(engine\.\S+,\S+)` \|", section, re.M)
    assert [config.folder.name for config in configs] == listed
    sparse = configs[-1].engine.sparse_attention
    assert (configs[0].engine.sparse_attention, sparse.min_tokens, sparse.slash) == (
        None,
        1024,
        160,
    )
