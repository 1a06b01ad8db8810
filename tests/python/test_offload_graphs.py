"""`generate` with graphs=True. On the CPU a step has the same fixed shapes, but is not captured."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import DEVICES, lines_of, python, run

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import kingpost  # noqa: E402
from kingpost.offload._models import _graphs  # noqa: E402
from offloading import MIXTURES, apply, distance, least_budget, make, offload, size_of  # noqa: E402

PROMPT = torch.arange(3, 1000, 50).view(2, 10)


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """How often each graph has run."""
    counts, capture = [], _graphs._capture

    def counting_capture(call, device):
        replay, index = capture(call, device), len(counts)
        counts.append(0)

        def counting_replay():
            counts[index] += 1
            return replay()

        return counting_replay

    monkeypatch.setattr(_graphs, "_capture", counting_capture)
    monkeypatch.setattr(_graphs, "_GROWTH_TOKENS", 16)
    return counts


def generate(model, count=12, prompt=PROMPT, **options):
    """Whatever the logits, the tokens are the same, and the first sequence is padded."""
    mask = torch.ones_like(prompt)
    mask[0, :2] = 0
    out = model.generate(
        input_ids=prompt.to(model.device),
        attention_mask=mask.to(model.device),
        max_new_tokens=count,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, ids: [3 + (37 * len(ids) + row) % 900, 950],
        sequence_bias=[[[950], -50.0]],
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
        **options,
    )
    return torch.stack(out.logits), out


def assert_alike(result, expected):
    """Rounding may tip a router now and then."""
    errors = sorted(map(distance, result.flatten(0, 1), expected.flatten(0, 1)))
    assert errors[len(errors) * 3 // 4] < 0.004


def sharp(family, **changes):
    """Its logits depend on which keys a step sees."""
    return make(family, torch.float16, initializer_range=0.06, **changes)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [*MIXTURES, "llama", "gemma2"])
def test_steps_give_the_logits_and_the_cache_of_plain_ones(family, device, replays):
    model = offload(sharp(family), device, graphs=True)
    expected, plain = generate(model, disable_compile=True)
    assert not replays
    result, out = generate(model)
    # 11 to 16 tokens, and 17 to 21. Each graph's first step runs as it is.
    assert replays == [5, 4]
    assert_alike(result, expected)
    assert torch.equal(generate(model)[0], result)
    for ours, theirs in zip(out.cache.layers, plain.cache.layers, strict=True):
        assert (type(ours), ours.get_seq_length()) == (type(theirs), 21)
        assert distance(ours.keys, theirs.keys) < 0.05
    more = [generate(model, 4, x.sequences, cache=copy.deepcopy(x.cache))[0] for x in (out, plain)]
    assert_alike(*more)


@pytest.mark.parametrize("device", DEVICES)
def test_the_budget_changes_no_bit(device):
    small, large = (offload(make("qwen3_moe"), device, each, graphs=True) for each in (0, 2))
    assert torch.equal(generate(small)[0], generate(large)[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", MIXTURES)
def test_experts_are_read_ahead_and_no_bit_changes(family, device):
    model = offload(make(family, num_hidden_layers=3), device, graphs=True)
    last = model.model.layers[-1].mlp.experts.experts
    last.reads_ahead = False
    expected = generate(model)[0]
    assert last.statistics().early_bytes == 0
    last.reads_ahead = True
    assert torch.equal(generate(model)[0], expected)
    assert last.statistics().early_bytes > 0


def test_a_router_in_host_memory_gives_no_guess():
    model = offload(make("qwen3_moe"), share=0, graphs=True)
    block = model.model.layers[-1].mlp
    assert block.gate.weight.is_offloaded
    generate(model, 4)
    assert block.experts.experts.statistics().early_bytes == 0


@pytest.mark.parametrize("device", DEVICES)
def test_past_max_tokens_and_with_beams_steps_are_plain(device, replays):
    model = offload(sharp("gpt_oss"), device, graphs=True, max_tokens=14)
    assert_alike(generate(model)[0], generate(model, disable_compile=True)[0])
    assert replays == [3]
    beams = [generate(model, 3, PROMPT[:1], num_beams=2, disable_compile=x)[0] for x in (0, 1)]
    assert torch.equal(*beams)
    generate(model, 4, output_hidden_states=True)
    assert replays == [3]


@pytest.mark.parametrize("device", DEVICES)
def test_weights_and_adapters_may_change_between_calls(device, replays):
    peft = pytest.importorskip("peft")
    model = offload(make("mixtral"), device, graphs=True)
    before = generate(model, 5)[0]
    model.load_state_dict(make("mixtral", seed=1).state_dict())
    assert distance(generate(model, 5)[0], before) > 0.5
    for dora in False, True:
        config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, use_dora=dora)
        adapted, graphs = peft.get_peft_model(model, config), len(replays)
        result = generate(adapted, 5)[0]
        assert len(replays) == graphs + (not dora)
        with adapted.disable_adapter():
            assert distance(generate(adapted, 5)[0][-1], result[-1]) > 0.05
        model = adapted.unload()


@pytest.mark.parametrize("device", DEVICES)
def test_threads_take_turns_and_the_model_is_freed(device):
    model = offload(make("qwen3_moe"), device, graphs=True)
    expected = generate(model, 5)[0]
    other = offload(make("qwen3_moe"), device, graphs=True)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda each: generate(each, 5)[0], [model, other, model]))
    assert all(torch.equal(each, expected) for each in results)
    watched = weakref.ref(model)
    del model
    gc.collect()
    assert watched() is None


@pytest.mark.gpu
def test_graphs_read_ahead_and_keep_to_the_budget(replays):
    model = make("qwen3_moe", hidden_size=2048, num_attention_heads=16, vocab_size=32000)
    options = {"graphs": True, "max_tokens": 100, "max_batch": 2, "verbose": False}
    budget = least_budget(model, kingpost.offload.apply, **options) + size_of(model) // 8
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_reserved()
    kingpost.offload.apply(model, budget, **options)
    assert model.lm_head.matrix.host_bytes > 32 << 20
    results = [generate(model, disable_compile=each)[0] for each in (False, False, True)]
    assert torch.cuda.max_memory_reserved() - held <= budget
    assert replays == [5, 4] * 2
    assert distance(results[1][-1], results[0][-1]) == 0
    assert min(map(distance, results[1][-4:], results[2][-4:])) < 0.03


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rotary embedding"),
        ({"attn_implementation": "flex_attention"}, "its attention is 'flex_attention'"),
    ],
)
def test_a_model_without_fixed_shapes_is_refused(changes, reason):
    model = make("llama", **changes)
    with pytest.raises(ValueError, match=f"graphs=True does not suit Llama.*{reason}"):
        apply(model, 1 << 30, graphs=True)
    assert type(model.lm_head) is torch.nn.Linear


@pytest.mark.gpu
def test_a_hook_that_waits_for_the_gpu_is_named():
    """In a process of its own, since a capture that fails may harm later ones."""
    program = python(f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from test_offload_graphs import generate, make, offload, pytest
        model = offload(make("qwen3_moe"), "cuda", graphs=True)
        model.lm_head.register_forward_hook(lambda *each: bool(each[2].isnan().any()) or None)
        with pytest.raises(RuntimeError, match="a hook or a layer waits for the GPU"):
            generate(model)
        print(len(generate(model, disable_compile=True)[0]))
    """)
    assert lines_of(run(program)) == ["12"]
