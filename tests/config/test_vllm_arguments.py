"""vLLM's arguments that are no settings here, in Python, in a run's config and as flags."""

import pytest

from jaxinfer import BeamSearchParams, SamplingParams
from jaxinfer.cli.serve import read_flags
from jaxinfer.config import EngineConfig
from jaxinfer.config.vllm_arguments import check_call_arguments
from jaxinfer.experiments.config_file import load_plan

pytestmark = pytest.mark.quick

HARMLESS = {
    "tokenizer_mode": "auto",
    "enable_chunked_prefill": True,
    "swap_space": 4,
    "lora_dtype": "auto",
    "fully_sharded_loras": True,
    "cpu_offload_gb": 0,
    "pipeline_parallel_size": 1,
    "skip_tokenizer_init": False,
}


def in_python(values, _):
    return EngineConfig(model="a/b", **values)


def as_flags(values, _):
    flags = [
        f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"
        for name, value in values.items()
    ]
    return read_flags([*flags, "a/b", "--seed=0"])[0]


def in_a_flag_file(values, folder):
    (folder / "flags.yaml").write_text(str(values))
    return read_flags(["a/b", "--seed=0", "--config", str(folder / "flags.yaml")])[0]


def in_a_run(values, _):
    overrides = [f"engine.{name}={value}" for name, value in values.items()]
    plan = load_plan("quickstart", ["engine.model=a/b", *overrides])
    return plan.points[0].config.engine


@pytest.mark.parametrize("read", [in_python, as_flags, in_a_flag_file, in_a_run])
def test_an_argument_is_dropped_only_if_it_changes_nothing(read, tmp_path):
    assert read(HARMLESS, tmp_path).model_dump() == read({}, tmp_path).model_dump()
    for name, value in [
        ("pipeline_parallel_size", 2),  # It is spelled much as tensor_parallel_size is.
        ("tokenizer_mode", "mistral"),
        ("cpu_offload_gb", 0.5),
        ("enable_prompt_embeds", True),
        ("worker_extension_cls", "my.Worker"),
        ("task", "embed"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.* is not implemented") as caught:
            read({name: value}, tmp_path)
        assert "did you mean" not in str(caught.value)
    with pytest.raises(ValueError, match=r"did you mean .*tensor.parallel.size"):
        read({"tensor_paralel_size": 2}, tmp_path)


def test_sampling_arguments():
    params = SamplingParams(seed=1, skip_clone=True, extra_args=None, truncate_prompt_tokens=None)
    params.flat_logprobs = False
    assert params.model_dump(exclude_unset=True) == {"seed": 1}
    with pytest.raises(ValueError, match=r"^logprob_token_ids is not implemented; a count of -1"):
        SamplingParams(logprob_token_ids=[1, 2])
    with pytest.raises(ValueError, match=r"^flat_logprobs=True is not implemented, only False$"):
        params.flat_logprobs = True
    with pytest.raises(ValueError, match=r"^allowed_token_ids is not implemented$"):
        BeamSearchParams(beam_width=2, max_tokens=2, allowed_token_ids=[1])


def test_call_arguments():
    check_call_arguments("chat", {"chat_template_content_format": "auto", "priority": None})
    with pytest.raises(ValueError, match=r"priority=\[2, 1\] is not implemented"):
        check_call_arguments("generate", {"priority": [2, 1]})
    with pytest.raises(TypeError, match="'lora_requests'; did you mean 'lora_request'"):
        check_call_arguments("generate", {"lora_requests": None})
    with pytest.raises(TypeError, match=r"unexpected keyword argument 'concurrency_limit'$"):
        check_call_arguments("chat", {"concurrency_limit": 2})
