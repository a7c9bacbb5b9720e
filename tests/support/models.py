"""Small checkpoints written by transformers, and transformers' answers for them."""

import copy
import json
from itertools import pairwise

import numpy as np
import torch
import transformers

from jaxinfer import SamplingParams
from tests.support import tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320  # wider than the tokenizer, as in real models
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "bos_token_id": tokenizers.BOS,
    "eos_token_id": tokenizers.EOS,
    "pad_token_id": None,
    # At the default of 0.02, even a RoPE base that is 100 times too large changes no token.
    "initializer_range": 0.2,
}
# Few and small shapes, so that tests compile little.
ENGINE = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4}


def random_model(model_type="llama", seed=0, **config):
    """A value of ... leaves a key of `SHAPE` out."""
    torch.manual_seed(seed)
    values = {key: value for key, value in (SHAPE | config).items() if value is not ...}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(values))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    for name, tensor in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "layer_scalar", "_proj_bias")):
            tensor += 0.2 * torch.randn_like(tensor)
        elif name.endswith("A_log"):  # At first a state forgets within a token or two.
            tensor -= 4
    return model.eval()


def save(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or tokenizers.byte_level(tokenizers.TEMPLATE)).save_pretrained(folder)
    return folder


def scripted_model(*scripts):
    """A model whose likeliest next token follows from the last one alone, as in the scripts."""
    model = random_model(hidden_size=VOCAB, num_attention_heads=2, num_hidden_layers=1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(1 if parameter.ndim == 1 else 0)
        model.model.embed_tokens.weight.copy_(torch.eye(VOCAB))
        for script in scripts:
            for token, following in pairwise(script):
                model.lm_head.weight[following, token] = 1
    return model


def edit_json(path, **changes):
    """A value of ... removes its key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def random_prompt(length, seed=0):
    rng = np.random.default_rng([seed, length])
    return {"prompt_token_ids": rng.integers(8, tokenizers.SIZE, length).tolist()}


def greedy(max_tokens=8, **changes):
    settings = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 3}
    return SamplingParams(**settings | changes)


def reference_logprobs(model, tokens):
    """Row i is for the token after tokens[i], from one uncached pass."""
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    return torch.log_softmax(logits.double(), dim=-1).numpy()


def assert_matches(model, result, tolerance=1e-3, real_ids=tokenizers.SIZE, is_greedy=True):
    """Every reported logprob, of the prompt and of each sample, against transformers."""
    prompt = result.prompt_token_ids
    for sample in result.outputs:
        assert sample.error is None
        assert len(sample.logprobs) == len(sample.token_ids) > 0
        tokens = prompt + sample.token_ids
        expected = reference_logprobs(model, tokens[:-1])
        reported = (result.prompt_logprobs or [None] * len(prompt))[1:] + sample.logprobs
        found, wanted = [], []
        for entries, token, row in zip(reported, tokens[1:], expected, strict=True):
            if entries is not None:
                assert token in entries
                found += [entry.logprob for entry in entries.values()]
                wanted += [row[id_] for id_ in entries]
        np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=0)
        if is_greedy:
            assert sample.token_ids == expected[len(prompt) - 1 :, :real_ids].argmax(1).tolist()


def samples(results):
    return [sample.token_ids for result in results for sample in result.outputs]


def assert_same_but_for_ties(sample, other, tolerance):
    """Equal greedy tokens and close logprobs, up to a position where rounding picks the winner."""
    for position, token in enumerate(sample.token_ids):
        own, others = sample.logprobs[position], other.logprobs[position]
        rival = other.token_ids[position]
        assert abs(own[token].logprob - others[token].logprob) < tolerance
        assert own[token].logprob - own[rival].logprob < tolerance
        if rival != token:
            return
