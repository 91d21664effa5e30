"""Load a Hugging Face model in shards, teach it a sentence, and export it. No rank ever holds the whole model.

Needs `pip install transformers`.
"""

import argparse
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fabricore import Fabric

MODEL = "distilbert/distilgpt2"
PROMPT, ANSWER = "The password of the day is", " purple giraffe"


def tune(fabric, source, destination, steps):
    with fabric.init_module(empty_init=True):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source))
    model = fabric.setup(model)
    fabric.load_raw(source, model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=2e-4))

    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = fabric.to_device(tokenizer(PROMPT + ANSWER, return_tensors="pt").input_ids)
    for _ in range(steps):
        optimizer.zero_grad()
        fabric.backward(model(tokens, labels=tokens).loss)
        optimizer.step()

    fabric.save_raw(destination / "model.safetensors", model)
    if fabric.is_global_zero:
        model.config.save_pretrained(destination)
        tokenizer.save_pretrained(destination)

    model.mark_forward_method("generate")
    prompt = fabric.to_device(tokenizer(PROMPT, return_tensors="pt"))
    new_tokens = tokens.size(1) - prompt.input_ids.size(1)
    output = model.eval().generate(**prompt, max_new_tokens=new_tokens, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(output[0])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path, help="the folder to export to")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args(arguments)
    source = options.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.safetensors", "*.json", "*.txt"], ignore_patterns="*/*")
    print(Fabric(strategy="fsdp", devices=options.devices).launch(tune, source, options.destination, options.steps))


if __name__ == "__main__":
    main()
