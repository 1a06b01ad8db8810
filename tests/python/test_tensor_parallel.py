"""examples/tensor_parallel.py gives one rank's results on several, and transformers' on one."""

import os
from pathlib import Path

import pytest

from harness import launch, lines_of, run

torch = pytest.importorskip("torch")

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"


def generate(folder, ranks, *options):
    """The text and the logits."""
    path = folder / "logits.pt"
    command = [EXAMPLE, "--prompt", PROMPT, "--tokens", 8, "--logits", path, *options]
    return lines_of(run(launch(ranks, command), patience=200)), torch.load(path)


@pytest.fixture(scope="module")
def pretrained():
    hub = pytest.importorskip("huggingface_hub")
    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            path = hub.hf_hub_download(MODEL, name)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {MODEL}: {error}")
    return Path(path).parent


@pytest.fixture(scope="module")
def alone(pretrained, tmp_path_factory):
    return generate(tmp_path_factory.mktemp("alone"), 1, "--device", "cpu", "--model", pretrained)


def test_one_rank_agrees_with_transformers(pretrained, alone):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    text, logits = alone
    prompt = tokenizers.Tokenizer.from_file(str(pretrained / "tokenizer.json")).encode(PROMPT).ids
    model = transformers.LlamaForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([prompt + logits.argmax(-1).tolist()[:-1]])).logits
    torch.testing.assert_close(logits, expected[0, len(prompt) - 1 :], rtol=0, atol=1e-3)
    assert "Paris" in text[0]


@pytest.mark.parametrize(("ranks", "options"), [(2, ["--fused"]), (4, [])])
def test_several_ranks_agree_with_one(pretrained, alone, tmp_path, ranks, options):
    text, logits = generate(tmp_path, ranks, "--device", "cpu", "--model", pretrained, *options)
    assert text == alone[0]
    torch.testing.assert_close(logits, alone[1], rtol=0, atol=1e-3)


@pytest.mark.gpu
def test_graphs_on_several_ranks_agree_with_one(tmp_path):
    expected_text, expected = generate(tmp_path, 1, "--model", "random")
    for ranks, options in ((2, ["--fused"]), (4, [])):
        text, logits = generate(tmp_path, ranks, "--model", "random", *options)
        assert text == expected_text
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)
