"""Prepares a directory for the gpt2 example, or times the same program in PyTorch.

download  openai-community/gpt2, with what transformers computes in reference.npz
random    the same for seeded random weights of those shapes
tiny      the same for a very small random model
time      generation in eager PyTorch, checked against reference.npz
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

PROMPT = "The tensors of a program stay on the device, because"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def transformers_tokens(model: GPT2LMHeadModel, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    model.generation_config.eos_token_id = None
    mask = torch.ones_like(ids)
    generated = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return list(generated[0, len(prompt) :].tolist())


def write_reference(directory: Path, model: GPT2LMHeadModel, prompt: list[int], count: int) -> None:
    """Computes on the CPU."""
    logits = model(torch.tensor([prompt])).logits[:, -1].numpy()
    generated = transformers_tokens(model, prompt, count)
    np.savez(directory / "reference.npz", prompt=prompt, logits=logits, generated=generated)


def download(directory: Path) -> None:
    files = ["config.json", "model.safetensors", "vocab.json", "merges.txt", "tokenizer*"]
    snapshot_download("openai-community/gpt2", local_dir=directory, allow_patterns=files)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    write_reference(
        directory, GPT2LMHeadModel.from_pretrained(directory), tokenizer.encode(PROMPT), 200
    )


def write_random(directory: Path, config: GPT2Config, spread: float, count: int) -> None:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(config).eval()
    # Biases start at zero and gains at one, which would hide mistakes.
    for parameter in model.parameters():
        parameter += spread * torch.randn_like(parameter)
    config.save_pretrained(directory)
    save_file(model.transformer.state_dict(), directory / "model.safetensors", {"format": "pt"})
    write_reference(directory, model, torch.randint(config.vocab_size, (11,)).tolist(), count)


class Model:
    """The example's program, on PyTorch's own fused operations."""

    def __init__(self, directory: Path) -> None:
        self.config = json.loads((directory / "config.json").read_text())
        self.weights = load_file(directory / "model.safetensors", DEVICE)
        shape = (self.config["n_positions"], 3 * self.config["n_embd"])
        self.caches = [torch.zeros(shape, device=DEVICE) for _ in range(self.config["n_layer"])]

    def linear(self, name: str, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return torch.addmm(self.weights[name + ".bias"], x, self.weights[name + ".weight"], out=out)

    def normalise(self, name: str, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weights[name + ".weight"], self.weights[name + ".bias"]
        return F.layer_norm(x, weight.shape, weight, bias, self.config["layer_norm_epsilon"])

    def next_logits(self, tokens: torch.Tensor, start: int) -> torch.Tensor:
        end, heads = start + len(tokens), self.config["n_head"]
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][start:end]
        for index, cache in enumerate(self.caches):
            layer = f"h.{index}."
            self.linear(layer + "attn.c_attn", self.normalise(layer + "ln_1", x), cache[start:end])
            queries, keys, values = cache[:end].view(1, end, 3, heads, -1).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(
                queries[:, :, start:], keys, values, is_causal=start == 0
            )
            x = x + self.linear(layer + "attn.c_proj", attended.transpose(1, 2).reshape(x.shape))
            hidden = self.linear(layer + "mlp.c_fc", self.normalise(layer + "ln_2", x))
            x = x + self.linear(layer + "mlp.c_proj", F.gelu(hidden, approximate="tanh"))
        return F.linear(self.normalise("ln_f", x[-1:]), self.weights["wte.weight"])

    def generate(self, prompt: list[int], count: int) -> list[int]:
        tokens, generated, start = torch.tensor(prompt, device=DEVICE), [], 0
        for _ in range(count):
            logits = self.next_logits(tokens, start)
            start += len(tokens)
            tokens = logits.argmax(1)
            generated.append(int(tokens.item()))
        return generated


def measure(directory: Path) -> None:
    reference = np.load(directory / "reference.npz")
    prompt, expected = reference["prompt"].tolist(), reference["generated"].tolist()
    theirs = GPT2LMHeadModel.from_pretrained(directory).to(DEVICE)
    programs: list[tuple[str, int, Callable[[list[int], int], list[int]]]] = [
        ("PyTorch", 4, Model(directory).generate),
        ("transformers", 2, lambda prompt, count: transformers_tokens(theirs, prompt, count)),
    ]
    for name, runs, generate in programs:
        for _ in range(runs):
            start = time.perf_counter()
            generated = generate(prompt, len(expected))
            rate = len(generated) / (time.perf_counter() - start)
            assert generated == expected, f"{name} generated {generated}, not {expected}"
            print(f"{name} on {DEVICE}: the same tokens, {rate:.0f} tokens a second")


def main() -> None:
    tiny = GPT2Config(
        vocab_size=101,
        n_positions=160,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    commands: dict[str, Callable[[Path], None]] = {
        "download": download,
        "random": lambda directory: write_random(directory, GPT2Config(), 0.02, 200),
        "tiny": lambda directory: write_random(directory, tiny, 0.4, 130),
        "time": measure,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    with torch.inference_mode():
        commands[options.command](options.directory)


if __name__ == "__main__":
    main()
