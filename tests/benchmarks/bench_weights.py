"""The memory that a rank needs to load and export a Hugging Face model in shards."""

import re
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from fabricore import Fabric
from harness import Row

RANKS = 4
SIZES = {"vocab_size": 16000, "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def peaks(fabric, folder):
    """By step, the most resident memory on top of what the process had before it made the model."""

    def load_and_export(name):
        start, found = resident("VmRSS"), {}
        with fabric.init_module(empty_init=True):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(folder / name)
            )
        model = fabric.setup(model)
        for work, call in {
            "`load_raw` of a folder": lambda: fabric.load_raw(folder / name, model),
            "`save_raw` to safetensors": lambda: fabric.save_raw(folder / "out.safetensors", model),
            "`save_raw` to a .pt file": lambda: fabric.save_raw(folder / "out.pt", model),
        }.items():
            Path("/proc/self/clear_refs").write_text("5")
            call()
            found[work] = resident("VmHWM") - start
        shard = sum(parameter.to_local().nbytes for parameter in model.parameters())
        return found, shard + max(parameter.numel() * parameter.element_size() for parameter in model.parameters())

    # The first time imports modules, whose memory does not depend on the model.
    load_and_export("tiny")
    return load_and_export("large")


def measure() -> list[Row]:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        for size, options in (
            ("tiny", {**tiny, "num_hidden_layers": 1}),
            ("large", {**SIZES, "num_hidden_layers": 16}),
        ):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**options))
            model.save_pretrained(folder / size, max_shard_size="200MB")
        results = Fabric(accelerator="cpu", strategy="fsdp", devices=RANKS).launch_all(peaks, folder)
        torch.testing.assert_close(load_file(folder / "out.safetensors"), dict(model.state_dict()), rtol=0, atol=0)
    allowance, peer = [max(size for _, size in results)], "its shard and the largest tensor"
    return [
        Row(
            f"Peak memory of the fullest of {RANKS} ranks, {work}",
            peer,
            [max(r[work] for r, _ in results)],
            allowance,
            1.3,
            True,
            "B",
        )
        for work in results[0][0]
    ]
