"""One Adam step of all of MiniLM at 8 x 64 tokens, beside PyTorch with its default and its fused optimizer."""

import argparse

import numpy as np
import torch
from exported_models import THREADS, show_steps
from harness import machine, print_table
from huggingface_hub import hf_hub_download
from models import model_file
from safetensors.torch import load_file
from transformers import BertConfig, BertModel

import opframe as of
from opframe import ops
from opframe.compiler.profiling import best_seconds

SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTH, RATE = 8, 64, 1e-5


def our_step():
    net = of.load(model_file("minilm", BATCH))
    hidden = net.outputs["last_hidden_state"]
    net.output("loss", loss := ops.ReduceMean(hidden * hidden, keepdims=False))
    of.optim.adam(loss, lr=RATE)
    return of.compile(net)


def pytorch_step(**options):
    model = BertModel(BertConfig.from_json_file(hf_hub_download(SOURCE, "config.json")), add_pooling_layer=False).eval()
    model.load_state_dict(load_file(hf_hub_download(SOURCE, "model.safetensors")), strict=False)
    optimizer = torch.optim.Adam(model.parameters(), RATE, **options)

    def step(feeds):
        optimizer.zero_grad()
        loss = model(**{name: torch.from_numpy(x) for name, x in feeds.items()}).last_hidden_state.square().mean()
        loss.backward()
        optimizer.step()
        return {"loss": loss.item()}

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", action="store_true", help="also print the slowest steps")
    torch.set_num_threads(THREADS)
    ids = np.random.default_rng(0).integers(1000, 30000, (BATCH, LENGTH))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    steps = {"opframe": our_step(), "PyTorch": pytorch_step(), "PyTorch, fused Adam": pytorch_step(fused=True)}
    for _ in range(2):
        losses = [float(step(feeds)["loss"]) for step in steps.values()]
        np.testing.assert_allclose(losses, losses[0], rtol=1e-3)
    seconds = best_seconds({name: lambda step=step: step(feeds) for name, step in steps.items()}, 4, 0.1)
    if parser.parse_args().steps:
        show_steps(steps["opframe"], feeds)
    print(machine(THREADS))
    rows = [(name, 1e3 * seconds[name], seconds[name] / seconds["opframe"]) for name in steps]
    print_table(["", "Step, ms", "opframe is faster by"], rows)


if __name__ == "__main__":
    main()
