"""`generate` past `max_tokens`, where the cache moves to host memory."""

import copy
import weakref

import pytest

from harness import DEVICES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

import kingpost  # noqa: E402
from kingpost.offload import _pinned, _tokens  # noqa: E402
from kingpost.offload._memory import HostBudget  # noqa: E402
from kingpost.offload._models import _budget, _long_attention  # noqa: E402
from offloading import distance, least_budget, make, offload  # noqa: E402

SHORT = {"max_tokens": 8, "max_batch": 2}
# Attention is then sharp enough for a key in the wrong place to show.
SHARP = {"initializer_range": 0.1, "eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(_tokens, "BLOCK_BYTES", 16 << 10)


def pair(family, device, dtype=torch.float32, **changes):
    """In float32 the two must pick the same tokens."""
    plain = make(family, dtype, **SHARP | changes)
    return offload(copy.deepcopy(plain), device, share=2, **SHORT), plain.to(device)


def prompt(device, length=21, padding=0):
    words = torch.randint(3, 1001, (2, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(words)
    mask[1, :padding] = 0
    return {"input_ids": words.to(device), "attention_mask": mask.to(device)}


def run(model, tokens=6, **inputs):
    return model.generate(
        **inputs, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True
    )


def cache_of(result):
    return next(each for each in result.values() if isinstance(each, transformers.Cache))


def check_alike(model, plain, **inputs):
    result, expected = run(model, **inputs), run(plain, **inputs)
    assert torch.equal(result.sequences, expected.sequences)
    assert distance(torch.stack(result.logits), torch.stack(expected.logits)) < 1e-4
    cache = cache_of(result)
    assert type(getattr(cache, "self_attention_cache", cache).layers[0]).__name__ == "SplitLayer"
    assert model.config._attn_implementation == plain.config._attn_implementation
    return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "gpt_oss", "deepseek_v3"])
def test_padding_beams_windows_sinks_and_latent_keys(family, device):
    model, plain = pair(family, device)
    check_alike(model, plain, **prompt(device, padding=13), num_beams=2)
    # This one starts within its share.
    check_alike(model, plain, **prompt(device, length=5), tokens=14)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("padding", "calls"), [(0, 2 * 5), (3, 0)])
def test_the_kernel_decodes_where_it_can(padding, calls, device, monkeypatch):
    model, plain = pair("qwen3", device, torch.float16)
    caches = []

    def attention(queries, cache, scale):
        caches.append((cache.gpu_tokens, cache.lengths.tolist()))
        return kingpost.offload.attention(queries, cache, scale=scale)

    monkeypatch.setattr(_long_attention, "attention", attention)
    inputs = prompt(device, padding=padding)
    result = run(model, **inputs)
    assert len(caches) == calls
    assert caches[-1:] in ([], [(8, [26, 26])])
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
    expected = plain(result.sequences, mask, (mask.cumsum(1) - 1).clamp(0)).logits[:, 20:-1]
    assert distance(torch.stack(result.logits, 1), expected.detach()) < 0.01


@pytest.mark.parametrize("device", DEVICES)
def test_embeddings_guesses_and_a_cache_that_is_used_again(device):
    model, plain = pair("gemma2", device)
    words = prompt(device)["input_ids"][:1].repeat(1, 2)
    check_alike(model, plain, inputs_embeds=plain.model.embed_tokens(words).detach())
    check_alike(model, plain, input_ids=words, prompt_lookup_num_tokens=3)
    first = run(model, input_ids=words)
    longer = torch.cat([first.sequences, words[:, :20]], 1)
    expected = run(plain, input_ids=longer)
    for cache in copy.deepcopy(cache_of(first)), cache_of(first):
        result = run(model, input_ids=longer, cache=cache)
        assert distance(torch.stack(result.logits), torch.stack(expected.logits)) < 1e-4
    with pytest.raises(RuntimeError, match="only through their cache"):
        cache.layers[1].keys.zero_()
    torch.testing.assert_close(cache.layers[1].keys + 0, cache_of(expected).layers[1].keys)


@pytest.mark.parametrize("device", DEVICES)
def test_models_that_take_no_chunks_or_no_other_attention_stay_right(device):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    check_alike(
        *pair("llama", device, rope_parameters=rope, max_position_embeddings=8), **prompt(device)
    )
    # It is given a cache, and never fills it.
    check_alike(*pair("openai-gpt", device), input_ids=prompt(device)["input_ids"], tokens=2)
    sizes = {"vocab_size": 1001, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    plain = transformers.T5ForConditionalGeneration(config).eval()
    model = offload(copy.deepcopy(plain), device, **SHORT)
    check_alike(model, plain.to(device), **prompt(device, padding=4), tokens=12)


@pytest.mark.gpu
def test_torchs_kernels_write_pinned_memory_in_place():
    device = torch.device("cuda", torch.cuda.current_device())
    memory = _pinned.Pinned((3, 5), torch.bfloat16, device, HostBudget())
    assert memory.on_device.data_ptr() == memory.on_host.data_ptr()
    memory.on_device[:, 1] = torch.arange(3, device=device)
    memory.wait()
    assert memory.on_host.sum(1).tolist() == [0, 1, 2]


def test_the_cache_keeps_to_host_bytes_and_gives_them_back():
    model = offload(make(**SHARP), share=2, host_bytes=60_000, **SHORT)
    for _ in range(3):
        run(model, **prompt("cpu"))
    with pytest.raises(MemoryError, match="host_bytes is 60000"):
        run(model, **prompt("cpu", length=90))
    assert model.config._attn_implementation == "sdpa"


class Peak(TorchDispatchMode):
    """Of the memory that operations allocate."""

    def __init__(self):
        super().__init__()
        self.now = self.most = 0

    def _free(self, count):
        self.now -= count

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not any(each.alias_info for each in func._schema.returns):
            for each in tree_leaves(result):
                if type(each) is torch.Tensor:
                    self.now += (memory := each.untyped_storage()).nbytes()
                    weakref.finalize(memory, self._free, memory.nbytes())
        self.most = max(self.most, self.now)
        return result


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_memory_beside_the_hosts_does_not_grow_with_the_length(family, monkeypatch):
    def untracked(count, _device):
        return torch.frombuffer(bytearray(count + 1), dtype=torch.uint8)[:count]

    monkeypatch.setattr(_pinned, "allocate_host", untracked)
    monkeypatch.setattr(_tokens, "BLOCK_BYTES", 128 << 10)
    model = offload(make(family, torch.float32, **SHARP), share=2, max_tokens=64)
    peaks = []
    for length in 256, 384:
        inputs = prompt("cpu", length, padding=1)
        with Peak() as peak:
            model.generate(**inputs, max_new_tokens=2)
        peaks.append(peak.most)
    # A token's own numbers remain. Its cache would be 384 bytes or more.
    assert peaks[1] - peaks[0] < 2 * 128 * 64


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "deepseek_v3"])
def test_peak_gpu_memory_stays_within_the_budget_at_any_length(family, monkeypatch):
    monkeypatch.undo()
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32}
    model = make(family, num_hidden_layers=8, max_position_embeddings=1 << 15, **heads | SHARP)
    budget = least_budget(model, kingpost.offload.apply, max_tokens=512)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    kingpost.offload.apply(model, budget, max_tokens=512)
    words = torch.randint(3, 1001, (1, 16384), device="cuda")
    assert model.generate(words, max_new_tokens=4).shape[1] == 16388
    assert torch.cuda.max_memory_reserved() - before <= budget


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_a_large_cache_that_grows_leaves_no_blocks_behind(graphs, monkeypatch):
    """A layer's keys go from 10 to 16 MiB, and torch rounds a fixed segment up to 2 MiB."""
    monkeypatch.undo()
    heads = {"num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 128}
    model = make("qwen3", num_hidden_layers=40, **heads | SHARP)
    options = {"max_tokens": 1024, "graphs": graphs}
    budget = least_budget(model, kingpost.offload.apply, **options)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    kingpost.offload.apply(model, budget, **options)
    for tokens, steps in (650, 4), (760, 16), (890, 16), (1020, 4):
        model.generate(torch.randint(3, 1001, (1, tokens), device="cuda"), max_new_tokens=steps)
    assert torch.cuda.max_memory_reserved() - before <= budget


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "OTHER"])
def test_the_users_own_allocator_settings_stay(variable, monkeypatch):
    for each in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        monkeypatch.delenv(each, raising=False)
    monkeypatch.setenv(variable, "max_split_size_mb:128")
    given = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", given.append)
    _budget.use_expandable_segments()
    assert given == ["expandable_segments:True"] * (variable == "OTHER")
