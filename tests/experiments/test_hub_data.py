"""The shipped benchmarks' configs, read through `datasets` from a hub on loopback."""

import json
import os
import subprocess
import sys

from tests.support import hub

OLD = "a" * 40
NEW = "b" * 40
SOLVED = [{"question": f"{n}+1?", "answer": f"{n}+1={n + 1}\n#### {n + 1}"} for n in range(5)]
PROBLEM = {"problem": "Halve 1.", "answer": r"\frac{1}{2}", "subject": "Algebra", "level": 1}


def exam(subject, count):
    question = {"subject": subject, "choices": ["w", "x", "y", "z"], "answer": 2}
    return [question | {"question": f"{subject} {n}"} for n in range(count)]


def gsm8k(question):
    test = [{"question": question, "answer": "So 2*500.\n#### 1,000"}]
    return hub.dataset_files("main", train=SOLVED, test=test)


REPOSITORIES = {
    "openai/gsm8k": {OLD: gsm8k("old?"), NEW: gsm8k("new?")},
    "HuggingFaceH4/MATH-500": {NEW: hub.dataset_files("default", test=[PROBLEM])},
    "cais/mmlu": {
        NEW: hub.dataset_files("all", dev=exam("law", 5) + exam("art", 5), test=exam("art", 9)[8:])
    },
}
# The hub's libraries read their environment once, as they are imported.
READ_FIRST_ROWS = """
import json, sys
from jaxinfer.experiments.config_file import load_plan

for name, *overrides in map(str.split, sys.argv[1:]):
    task = load_plan(name, overrides).points[0].config.task
    try:
        row = next(task.read())
        print(json.dumps([task.describe(row), task.references(row), task.pinned().revision]))
    except ValueError as error:
        print(json.dumps(str(error)))
"""


def test_data_sets_are_read_at_one_commit_online_and_offline(tmp_path):
    def read(*commands, **environment):
        environment |= {"HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        printed = subprocess.check_output(
            [sys.executable, "-c", READ_FIRST_ROWS, *commands], env=inherited | environment
        )
        return list(map(json.loads, printed.splitlines()))

    with hub.serving(REPOSITORIES) as address:
        old, new, math, mmlu, *errors = read(
            f"gsm8k task.revision={OLD}",
            "gsm8k",
            "math500",
            "mmlu",
            "gsm8k task.split=tset",
            "gsm8k task.subset=other",
            "gsm8k task.input=hf://datasets/no/such",
            HF_ENDPOINT=address,
        )
        offline, stale = read(
            "gsm8k", f"gsm8k task.revision={OLD}", HF_ENDPOINT=address, HF_HUB_OFFLINE="1"
        )
    assert (old[0].endswith("Question: old?\nAnswer:"), old[2]) == (True, OLD)
    assert (new[0].endswith("Question: new?\nAnswer:"), *new[1:]) == (True, ["1,000"], NEW)
    assert all(f"Question: {x['question']}\nAnswer: {x['answer']}\n\n" in new[0] for x in SOLVED)
    assert (math[0].endswith(r"\boxed{}."), math[1]) == (True, [r"\frac{1}{2}"])
    assert "art 4\nA. w\nB. x\nC. y\nD. z\nAnswer: C\n\nart 8\n" in mmlu[0]
    assert ("law" in mmlu[0], mmlu[1]) == (False, ["C"])
    assert "has no split 'tset'; did you mean 'test'?" in errors[0]
    assert "'main'" in errors[1]
    assert "did not supply the data set no/such" in errors[2]
    assert offline == new
    assert f"the local copy is not of commit {OLD}" in stale
