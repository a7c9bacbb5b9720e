"""The guide's recipes, each in a process of its own, against a server process."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.benchmarks.server_process import server_process
from tests.support import scripted
from tests.support.tool_templates import HERMES

pytestmark = pytest.mark.slow

GUIDE = Path(__file__).parents[2] / "docs/guides/agents.md"
INSPECT, PYDANTIC_AI = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
CALL = json.dumps({"name": "add", "arguments": {"x": 1234, "y": 4321}})
# The prompt's last token picks the script. The sum is said only if the tool really returned it.
TEMPLATE = (
    HERMES + "{% if add_generation_prompt %}{% if messages[-1].content == '5555' and "
    "messages[-2].reasoning_content == 'I need the tool.' %}(sum){% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = scripted.save_scripted(
        tmp_path_factory.mktemp("agent"),
        ["<think>", "I need the tool.", "</think>", "<tool_call>", CALL, "</tool_call>"],
        TEMPLATE,
        other_scripts=[["(sum)", "It is 5555."], ["[", "7", "]"]],
    )
    flags = "--served-model-name=qwen --max-num-seqs=1 --max-num-batched-tokens=16"
    with server_process(folder, *flags.split()) as server:
        yield server.url


def run(recipe, url, folder):
    recipe = recipe.replace("http://127.0.0.1:8000", url)
    env = os.environ | {"XDG_DATA_HOME": str(folder)}
    command = [sys.executable, "-c", recipe]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_inspect_ai(url, tmp_path):
    thought = "print(log.samples[0].messages[1].content[0].reasoning)"
    assert run(INSPECT + thought, url, tmp_path)[-2:] == ["1.0", "I need the tool."]


def test_pydantic_ai(url, tmp_path):
    assert run(PYDANTIC_AI, url, tmp_path)[-2:] == ["It is 5555.", "digits={7}"]
