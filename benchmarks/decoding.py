"""A token of a Llama of 135M parameters, with a cache that grows, beside ONNX Runtime. No shape repeats.

The model has the sizes of SmolLM2-135M, and seeded weights, in float32 and in 4 bits.
Any other file with the same inputs can be given instead.
"""

import argparse
import getpass
import tempfile
import time
from pathlib import Path

import numpy as np
from exported import _with_cache, export, wrapped
from exported_models import THREADS, session_of
from harness import machine, print_table
from quantizing import in_four_bits

import opframe as of
from opframe.compiler.profiling import SETTLE_SECONDS

LAYERS, SHARED_HEADS, FEATURES, WORDS = 30, 3, 64, 49152
PROMPT, WARM, TOKENS, TURNS = 32, 3, 12, 4


def prompt_feeds(batch, length, past):
    cache = {f"past.{k}": np.zeros((batch, SHARED_HEADS, past, FEATURES), np.float32) for k in range(2 * LAYERS)}
    ids = np.random.default_rng(0).integers(WORDS, size=(batch, length))
    return {"input_ids": ids, "attention_mask": np.ones((batch, past + length), np.int64), **cache}


def llama_file():
    path = Path(tempfile.gettempdir(), f"opframe-models-{getpass.getuser()}", "llama-135m.onnx")
    if not path.exists():
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": LAYERS, "vocab_size": WORDS}
        config = LlamaConfig(num_attention_heads=9, num_key_value_heads=SHARED_HEADS, tie_word_embeddings=True, **sizes)
        path.parent.mkdir(exist_ok=True)
        module = wrapped(*_with_cache(LlamaForCausalLM(config), LAYERS))
        export(module, prompt_feeds(2, 3, 4), partial := path.with_suffix(".part"), "torchscript")
        partial.replace(path)
    return path


def tokens(run):
    """Gives the seconds and the logits of each token. The text is fixed, so that both sides do the same work."""
    feeds = prompt_feeds(1, PROMPT, 0)
    for word in range(100, WORDS):
        start = time.perf_counter()
        logits, *cache = run(feeds)
        yield time.perf_counter() - start, logits
        feeds = {"input_ids": np.array([[word]]), "attention_mask": np.ones((1, cache[0].shape[2] + 1), np.int64)}
        feeds |= {f"past.{k}": tensor for k, tensor in enumerate(cache)}


def measure(path, precision):
    session, run = session_of(path), of.compile(of.load(path), precision=precision)
    sides = tokens(lambda feeds: list(run(feeds).values())), tokens(lambda feeds: session.run(None, feeds))
    seconds, error = [], 0
    for count in (1 + WARM, *[TOKENS] * TURNS):
        turn = []
        for side in sides:
            time.sleep(SETTLE_SECONDS)
            turn.append([next(side) for _ in range(count)])
        error = max(error, *(np.linalg.norm(a - b) / np.linalg.norm(b) for (_, a), (_, b) in zip(*turn)))
        seconds.append([np.mean([taken for taken, _ in side]) for side in turn])
    assert error < 0.05, f"{path} gives other results"
    ours, theirs = 1e3 * np.min(seconds[1:], 0)
    return Path(path).name, precision, ours, theirs, theirs / ours, f"{error:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--precision", default="float32")
    arguments = parser.parse_args()
    print(f"## Decoding on {machine(THREADS)}\n")
    rows = (
        measure(path, arguments.precision) for path in arguments.files or [llama_file(), in_four_bits(llama_file())]
    )
    print_table(["file", "precision", "ms a token", "ONNX Runtime's", "speed-up", "relative difference"], rows)


if __name__ == "__main__":
    main()
