"""What a run knows of the files that it names, and what a manifest may do."""

import hashlib
import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from jaxinfer.experiments import manifest as manifest_module
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.manifest import identify
from jaxinfer.experiments.run import Models
from tests.support import models
from tests.support.runs import contents

DATA = Path(__file__).parent.parent / "data"
LARGE = 17 << 20
UNSAMPLED = 5000  # The sampled hash of a large file skips this byte.
NAMES = {
    "engine.model": "model",
    "engine.tokenizer": "tokenizer",
    "engine.speculative_config.model": "draft",
    "engine.chat_template": "template.jinja",
    "engine.sparse_attention.config": "heads.json",
}
OVERRIDES = [f"{key}={name}" for key, name in NAMES.items()]
FILES = [
    "model/model.safetensors",
    "model/shards/1.safetensors",
    "model/weights/layer_0/ocdbt.process_0/d/0a1b",
    "tokenizer/tokenizer.json",
    "tokenizer/additional_chat_templates/tool_use.jinja",
    "draft/model.safetensors",
    "template.jinja",
    "heads.json",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """No model could load from these."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXINFER_CACHE_ROOT", str(tmp_path / "cache"))
    for path in map(Path, FILES):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x" * 2 * UNSAMPLED)
    index = {"weight_map": {"a": "shards/1.safetensors"}}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))


@pytest.fixture
def cache_at_once(monkeypatch):
    monkeypatch.setattr("jaxinfer.experiments.hashes.CLOCK_TICK_SECONDS", 0)


def identity(*overrides):
    return identify(load_plan("quickstart", overrides or OVERRIDES).points[0].config)


def set_byte(name, value):
    """Keeps the file's size, inode and mtime."""
    before = os.stat(name)
    while os.stat(name).st_ctime_ns == before.st_ctime_ns:
        with open(name, "r+b") as file:
            file.seek(UNSAMPLED)
            file.write(value)
        os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", FILES)
def test_every_byte_counts(name, cache_at_once):
    Path(name).write_bytes(b"x" * LARGE)
    before = identity()
    set_byte(name, b"y")
    assert identity() != before
    set_byte(name, b"x")
    assert identity() == before


def test_a_large_file_is_read_once_unless_it_is_too_new_to_trust_its_times(monkeypatch, tmp_path):
    Path(FILES[0]).write_bytes(b"x" * LARGE)
    read, file_digest = [], hashlib.file_digest

    def counted(file, algorithm):
        read.append(file.name)
        return file_digest(file, algorithm)

    def readings(tick_seconds):
        monkeypatch.setattr("jaxinfer.experiments.hashes.CLOCK_TICK_SECONDS", tick_seconds)
        read.clear()
        assert identity() == identity()
        return read.count(str(tmp_path / FILES[0]))

    monkeypatch.setattr(hashlib, "file_digest", counted)
    assert [readings(3600), readings(0), readings(0)] == [2, 1, 0]
    (entry,) = contents(tmp_path / "cache")
    entry.write_text("[1")
    assert readings(0) == 1
    monkeypatch.setenv("JAXINFER_CACHE_ROOT", str(entry))  # No folder can be made there.
    assert readings(0) == 2


def test_the_hash_that_old_folders_hold_is_unchanged():
    shutil.copytree(DATA / "converted-v1", "old")
    Path("old/model.safetensors").write_bytes(random.Random(0).randbytes(9 << 20))
    Path("template.jinja").write_text("{{ messages }}")
    found = identity("engine.model=old", "engine.chat_template=template.jinja")
    released = "d0e08f857e644ae716648a75f10613bc656395b6a0f2e3080b51c38bdbc71d65"
    assert found["the model or a file of it"] == released


def test_a_negated_tensor_makes_another_run_and_compare_says_so(jaxinfer, tmp_path):
    model = models.random_model(intermediate_size=16384)  # so that most bytes are not sampled
    weights = models.save(model, tmp_path / "real") / "model.safetensors"
    command = "run", "quickstart", "engine.model=real", "engine.deterministic=false"
    command += "sampling.max_tokens=1", *(f"engine.{k}={v}" for k, v in models.ENGINE.items())
    assert jaxinfer(*command, "output_dir=a")[0] == 0
    tensors = load_file(weights)
    tensors["model.norm.weight"] *= -1
    save_file(tensors, weights, metadata={"format": "pt"})
    assert "a file of it differs" in jaxinfer(*command, "output_dir=a")[2]
    assert jaxinfer(*command, "output_dir=b")[0] == 0
    assert "model_files" in jaxinfer("compare", "a", "b")[1]


@pytest.mark.parametrize("put_back", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_a_file_that_changes_while_the_model_loads_is_refused(
    jaxinfer, monkeypatch, name, put_back
):
    def load(*_):
        set_byte(name, b"y")
        if put_back:
            set_byte(name, b"x")

    monkeypatch.setattr(Models, "load", load)
    code, _, error = jaxinfer("run", "quickstart", *OVERRIDES)
    assert (code, contents(Path("runs"))) == (1, {})
    assert "changed while the run was starting" in error


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """A run folder whose manifest names a pattern. Tells whether its module has been imported."""
    Path("their_pattern.py").write_text("pattern = max")
    monkeypatch.syspath_prepend(tmp_path)
    manifest = json.loads(
        (shutil.copytree(DATA / "run-v1", tmp_path / "theirs") / "manifest.json").read_text()
    )
    manifest["config"]["engine"] |= {"model": "model", "max_num_batched_tokens": None}
    manifest["config"]["engine"]["sparse_attention"] = {"pattern": "their_pattern:pattern"}
    manifest["config"]["trust_code"] = True
    for name in ("theirs/manifest.json", "renamed.json"):
        Path(name).write_text(json.dumps(manifest))
    Path("base.yaml").write_text("extends: theirs/manifest.json")
    Path("mine.yaml").write_text("extends: base.yaml")
    yield lambda: "their_pattern" in sys.modules
    sys.modules.pop("their_pattern", None)


@pytest.mark.parametrize(
    "command",
    [
        "run theirs/manifest.json",
        "run theirs/manifest.json trust_code=false",
        "run renamed.json",
        "run mine.yaml",
        "run mine.yaml sweep.engine.sparse_attention=[null, {segment: 128}]",
        "verify theirs/manifest.json",
    ],
)
def test_a_manifest_imports_nothing_unless_it_is_trusted(jaxinfer, imported, command):
    code, _, error = jaxinfer(*command.split(maxsplit=2))
    assert (code, imported()) == (1, False)
    assert "'their_pattern:pattern'; if you trust that code, add trust_code=true" in error


def test_reading_a_run_folder_imports_nothing(jaxinfer, imported):
    assert jaxinfer("compare", "theirs", "theirs")[0] == 0
    assert (
        "different experiment"
        in jaxinfer("run", "quickstart", "engine.model=model", "output_dir=theirs")[2]
    )
    assert load_plan("theirs/manifest.json", ["engine.sparse_attention=null"]).points
    assert not imported()


def test_trusted_code_and_ones_own_are_imported(imported):
    Path("trusting.yaml").write_text("{extends: mine.yaml, trust_code: true}")
    for name, overrides in [
        ("theirs/manifest.json", ["trust_code=true"]),
        ("theirs/manifest.json", ["trust_code=true", "sweep.sampling.n=[1,2]"]),
        ("trusting.yaml", []),
        (
            "quickstart",
            ["engine.model=model", "engine.sparse_attention.pattern=their_pattern:pattern"],
        ),
    ]:
        assert "the pattern's source file" in identify(load_plan(name, overrides).points[-1].config)
    assert imported()
    with pytest.raises(ValueError, match="trust_code should be true or false"):
        load_plan("theirs/manifest.json", ["trust_code=no"])


def test_an_edit_of_the_source_changes_the_versions(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest_module, "__file__", str(tmp_path / "jaxinfer/experiments/x.py"))
    monkeypatch.setattr(manifest_module, "_source_hash", manifest_module._source_hash.__wrapped__)
    kernel = tmp_path / "pallas_kernels" / "matmuls" / "mosaic.py"
    kernel.parent.mkdir(parents=True)
    kernel.write_text("STEP = 64")
    before = manifest_module.package_versions()
    assert manifest_module.package_versions() == before
    kernel.write_text("STEP = 32")
    assert manifest_module.package_versions() != before
