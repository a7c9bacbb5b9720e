"""Using a run's manifest as a config, to repeat the run or to vary it."""

import copy

from jaxinfer.experiments.config_keys import set_key
from jaxinfer.experiments.manifest import DETERMINISTIC, REASONING_PARSER, Manifest
from jaxinfer.experiments.tasks import make_task
from jaxinfer.scoring.user_code import is_code
from jaxinfer.tasks import CODE_KEYS
from jaxinfer.utils.dotted_keys import MISSING, Values, value_at

_THINKING = {REASONING_PARSER, "sampling.stop_in_reasoning", "sampling.max_tokens"}
_CAPS = {"sampling.max_tokens", "sampling.max_answer_tokens"}
# Each setting on the left decides the defaults of those on the right.
_DERIVED_FROM = {
    "engine.model": {
        "engine.revision",
        "engine.dtype",
        "engine.max_model_len",
        "engine.enable_lora",
        "engine.max_lora_rank",
        *_THINKING,
    },
    "engine.chat_template": _THINKING,
    REASONING_PARSER: _THINKING,
    DETERMINISTIC: {"engine.max_num_batched_tokens", "engine.max_num_seqs"},
    "engine.seed": {"sampling.seed"},
    "engine.sparse_attention": {
        "engine.max_num_batched_tokens",
        "engine.sparse_attention.min_tokens",
    },
    "task.name": _CAPS,
    "task.subset": _CAPS,
}


def config_values(manifest: Manifest) -> Values:
    values = copy.deepcopy(manifest.config)
    values["engine"].pop("distributed", None)  # It describes the launch, not the experiment.
    values["engine"]["reasoning_parser"] = manifest.setting(REASONING_PARSER)
    values.pop("output_dir", None)
    values.pop("trust_code", None)  # A manifest cannot vouch for itself.
    return values


def unset_stale_defaults(values: Values, manifest: Manifest) -> None:
    """Unsets the defaults that the manifest's run derived from a setting that has since changed.

    A manifest holds resolved settings. Without this, `engine.model=other` would run the other
    model with the first one's revision and dtype.
    """
    requested = copy.deepcopy(values)
    user_keys = set(manifest.experiment)
    if manifest.setting("sampling.max_tokens") == _token_cap(manifest):
        user_keys.discard("sampling.max_tokens")
    for source, derived_keys in _DERIVED_FROM.items():
        if value_at(requested, source) == manifest.setting(source):
            continue
        for key in derived_keys - user_keys:
            value = value_at(requested, key)
            if value is not MISSING and value == manifest.setting(key):
                set_key(values, key, None)


def _token_cap(manifest: Manifest) -> int | None:
    """Asks a built-in task without the user's code, which may not be trusted."""
    values = {key: value for key, value in manifest.config["task"].items() if key not in CODE_KEYS}
    name = manifest.config["task"].get("name")
    return None if is_code(name) else make_task(values | {"name": name}).token_cap()
