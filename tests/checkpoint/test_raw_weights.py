"""`load_raw` and `save_raw`, against the safetensors library, torch and transformers."""

import errno
import io
import os
import resource
import signal
import zipfile
from pathlib import Path

import fsspec
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from fabricore.errors import DesyncError, FabricoreError, UsageError
from fabricore.strategies import FSDPStrategy, ModelParallelStrategy
from recipes import assert_same_bits, make_net, split_blocks, weights
from support import cpu_fabric


def forked(devices=2, **options):
    """Forked ranks need not import transformers again."""
    return cpu_fabric(devices, FSDPStrategy(start_method="fork", **options))


class Odd(nn.Module):
    """Ties, a scalar, fewer rows than ranks, no elements, strides and other dtypes."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head, self.one = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False), nn.Linear(4, 1)
        self.head.weight, self.scale = self.embed.weight, nn.Parameter(torch.rand(()))
        buffers = {"mask": torch.rand(3) > 0.5, "none": torch.ones(0, 2), "turned": torch.rand(2, 3).bfloat16().T}
        for name, buffer in {**buffers, "count": torch.tensor(seed)}.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.head(self.embed(x))


def whole_state(module):
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in module.state_dict().items()}


@pytest.mark.parametrize(
    "make_fabric", [lambda: cpu_fabric(1, "auto"), lambda: forked(3), lambda: forked(4, device_mesh=(2, 2))]
)
def test_both_formats_go_out_and_come_back(tmp_path, make_fabric):
    expected = dict(Odd(1).state_dict())

    def run(fabric):
        for name in ("odd.safetensors", "odd.pt"):
            fabric.save_raw(tmp_path / "new" / name, fabric.setup(Odd(1)))
            fabric.load_raw(tmp_path / "new" / name, other := fabric.setup(Odd(2)))
            assert_close(whole_state(other), expected, rtol=0, atol=0)

    make_fabric().launch(run)
    for mapped in (False, True):
        saved = torch.load(tmp_path / "new" / "odd.pt", weights_only=True, mmap=mapped)
        assert_close(dict(saved), expected, rtol=0, atol=0)
        assert saved["head.weight"].data_ptr() == saved["embed.weight"].data_ptr()
    del expected["head.weight"]
    assert_close(load_file(tmp_path / "new" / "odd.safetensors"), expected, rtol=0, atol=0)
    assert sorted(os.listdir(tmp_path / "new")) == ["odd.pt", "odd.safetensors"]


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
def test_a_flipped_weight_in_an_export_is_refused(tmp_path, name):
    fabric, path, model = cpu_fabric(1, "auto"), tmp_path / name, make_net(1)
    fabric.save_raw(path, make_net(0))
    assert name != "w.pt" or zipfile.ZipFile(io.BytesIO(path.read_bytes())).testzip() is None
    whole = path.read_bytes()
    for tensor in make_net(0).state_dict().values():
        damaged = bytearray(whole)
        damaged[whole.index(tensor.numpy().tobytes()) + 1] ^= 4
        path.write_bytes(damaged)
        with pytest.raises(FabricoreError, match="damaged"):
            fabric.load_raw(path, model)
    assert_same_bits(weights(model), weights(make_net(1)))


def test_tensor_parallel_shards(tmp_path):
    save_file(make_net(0).state_dict(), tmp_path / "in.safetensors")

    def run(fabric):
        fabric.load_raw(tmp_path / "in.safetensors", model := fabric.setup(make_net(1)))
        fabric.save_raw(tmp_path / "out.safetensors", model)

    cpu_fabric(4, ModelParallelStrategy(split_blocks, 2, 2, start_method="fork")).launch(run)
    assert_close(load_file(tmp_path / "out.safetensors"), dict(make_net(0).state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
def test_urls_and_compiled_modules(name):
    fabric, url, other = cpu_fabric(1, "auto"), f"memory://raw[1]/{name}", make_net(1)
    fabric.save_raw(url, torch.compile(make_net(0), backend="eager"))
    fabric.load_raw(url, other)
    fsspec.filesystem("memory").rm_file(url)
    assert_same_bits(weights(other), weights(make_net(0)))


def test_files_that_do_not_fit_change_nothing(tmp_path):
    fabric, path, model = cpu_fabric(1, "auto"), tmp_path / "w.safetensors", nn.Linear(2, 2)
    before = weights(model)
    for stored, error in (
        ({"weight": torch.ones(2, 2)}, r"Missing key\(s\): \['bias'\].*strict=False"),
        ({"weight": torch.ones(2, 2), "bias": torch.ones(2), "x": torch.ones(1)}, r"Unexpected key\(s\): \['x'\]"),
        ({"weight": torch.ones(2, 2), "bias": torch.ones(3)}, "size mismatch for bias"),
    ):
        save_file(stored, path)
        with pytest.raises(RuntimeError, match=error):
            fabric.load_raw(path, model)
    with pytest.warns(UserWarning, match="Nothing was loaded"):
        fabric.load_raw(path, nn.Sequential(model), strict=False)
    with pytest.raises(UsageError, match=r"meta device.*fabric\.setup"):
        fabric.load_raw(path, nn.Linear(2, 2, device="meta"))
    with pytest.raises(TypeError, match="SGD"):
        fabric.load_raw(path, torch.optim.SGD(model.parameters()))
    with pytest.raises(FileNotFoundError, match="absent"):
        fabric.load_raw(tmp_path / "absent.safetensors", model)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(FabricoreError, match=r"w\.safetensors is truncated"):
        fabric.load_raw(tmp_path, model)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"bias": "second.safetensors"}}')
    with pytest.raises(FileNotFoundError, match=r"incomplete.*second\.safetensors"):
        fabric.load_raw(tmp_path, model)
    assert_same_bits(weights(model), before)


def test_a_failed_export_raises_on_all_ranks_and_keeps_the_old_file(tmp_path):
    (path := tmp_path / "w.safetensors").write_bytes(b"old")

    def run(fabric):
        model = fabric.setup(nn.Linear(300, 300))
        with pytest.raises(IsADirectoryError, match="Name a file"):
            fabric.save_raw(tmp_path, model)
        with pytest.raises(TypeError, match="needs a module"):
            fabric.save_raw(path, {"model": model})
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match=r"w\.safetensors") as caught:
            fabric.save_raw(path, model)
        assert caught.value.errno == errno.EFBIG
        with pytest.raises(DesyncError, match="same module"):
            fabric.save_raw(path, nn.Linear(1, 1 + fabric.global_rank))

    forked().launch(run)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["w.safetensors"], b"old")


# Hugging Face

SIZES = {"vocab_size": 51, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": {**SIZES, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {**DECODER, "tie_word_embeddings": True},
    "gpt_neox": {**SIZES, "intermediate_size": 48},
    # Its files hold each expert by itself, and the model holds them stacked.
    "mixtral": {**DECODER, "num_local_experts": 12},
    "t5": {**SIZES, "d_ff": 48, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0, "dropout_rate": 0},
}
TOKENS = torch.randint(3, 51, (4, 6), generator=torch.Generator().manual_seed(0))


def auto_class(family):
    return transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM


def pretrained(family):
    torch.manual_seed(0)
    return auto_class(family).from_config(transformers.AutoConfig.for_model(family, **FAMILIES[family]))


def is_block(layer):
    return type(layer).__name__.endswith(("Block", "DecoderLayer", "NeoXLayer")) and "Moe" not in type(layer).__name__


def step(model, tokens, backward=torch.Tensor.backward):
    backward(model(input_ids=tokens, labels=tokens).loss)
    torch.optim.SGD(model.parameters(), 0.1).step()


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, labels=TOKENS).logits


def continued(model):
    return model.generate(input_ids=TOKENS, max_new_tokens=3, do_sample=False)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_model_is_loaded_trained_and_exported_in_shards(tmp_path, family):
    whole = pretrained(family)
    whole.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    spreads = {name: parameter.std().item() for name, parameter in whole.named_parameters()}

    def run(fabric):
        with fabric.init_module(empty_init=True):
            model = auto_class(family).from_config(transformers.AutoConfig.from_pretrained(tmp_path / "in"))
        model = fabric.setup(model)
        assert {name: p.full_tensor().std().item() for name, p in model.named_parameters()} == pytest.approx(
            spreads, rel=0.3
        )
        fabric.load_raw(tmp_path / "in", model)
        loaded = logits(model)
        step(model, TOKENS.chunk(2)[fabric.global_rank], fabric.backward)
        model.save_pretrained(tmp_path / "own")
        fabric.save_raw(tmp_path / "out" / "model.safetensors", model)
        if fabric.is_global_zero:
            model.config.save_pretrained(tmp_path / "out")
        model.mark_forward_method("generate")
        return loaded, continued(model)

    loaded, generated = forked(auto_wrap_policy=is_block).launch(run)
    assert_close(loaded, logits(whole))
    step(whole, TOKENS)
    for folder in ("out", "own"):
        exported, report = auto_class(family).from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(report.values())
        assert_close(logits(exported), logits(whole))
    assert_close(generated, continued(whole))


def test_save_pretrained_of_a_sharded_model_writes_what_the_whole_one_does(tmp_path):
    def export(model, folder):
        model.generation_config.update(eos_token_id=[2, 7])
        model.save_pretrained(tmp_path / folder)

    def adapted():
        model = with_adapters(pretrained("llama"))
        return model.apply(lambda layer: [p.data.add_(1) for p in layer.parameters(recurse=False)])

    def run(fabric):
        export(model := fabric.setup(pretrained("llama")), "sharded/base")
        export(fabric.setup(adapted()), "sharded/adapters")
        with pytest.raises(OSError, match="directory"):
            model.save_pretrained(f"{__file__}/inside")
        step(model, TOKENS.chunk(2)[fabric.global_rank], fabric.backward)
        trained = logits(model)
        with pytest.raises(DesyncError, match="every rank must call it"):
            model.save_pretrained(tmp_path / "alone") if fabric.is_global_zero else fabric.barrier()
        return trained

    def files(folder):
        found = (path for path in (tmp_path / folder).rglob("*") if path.is_file())
        return {path.relative_to(tmp_path / folder): path.read_bytes() for path in found}

    trained = forked(auto_wrap_policy=is_block).launch(run)
    export(whole := pretrained("llama"), "whole/base")
    export(adapted(), "whole/adapters")
    assert files("sharded") == files("whole") and b"7" in files("whole")[Path("base/generation_config.json")]
    step(whole, TOKENS)
    assert_close(trained, logits(whole))


def with_adapters(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"]))


def test_adapters_start_as_no_change_and_train(tmp_path):
    pretrained("llama").save_pretrained(tmp_path / "in")

    def run(fabric):
        with fabric.init_module(empty_init=True):
            model = with_adapters(pretrained("llama"))
        model = fabric.setup(model)
        fabric.load_raw(tmp_path / "in", model)
        fabric.save_raw(tmp_path / "start.pt", model)
        loaded = logits(model)
        step(model, TOKENS.chunk(2)[fabric.global_rank], fabric.backward)
        fabric.save_raw(tmp_path / "tuned.safetensors", model)
        return loaded, continued(model)

    loaded, generated = forked(auto_wrap_policy=is_block).launch(run)
    assert_close(loaded, logits(pretrained("llama")))
    whole, tuned = with_adapters(pretrained("llama")), with_adapters(pretrained("llama"))
    whole.load_state_dict(torch.load(tmp_path / "start.pt"))
    step(whole, TOKENS)
    cpu_fabric(1, "auto").load_raw(tmp_path / "tuned.safetensors", tuned)
    assert not torch.allclose(logits(whole), loaded)
    assert_close(logits(tuned.merge_and_unload()), logits(whole))
    assert_close(generated, continued(whole))


def test_the_checkpoint_of_a_base_model_with_obsolete_buffers(tmp_path):
    whole, other = pretrained("gpt2"), pretrained("gpt2").apply(lambda m: [p.data.zero_() for p in m.parameters()])
    save_file({**whole.transformer.state_dict(), "h.0.attn.bias": torch.ones(1)}, tmp_path / "model.safetensors")
    cpu_fabric(1, "auto").load_raw(tmp_path, other)
    assert_close(logits(other), logits(whole))


def test_an_empty_head_leaves_a_real_backbone_alone():
    def run(fabric):
        model = pretrained("gpt_neox")
        before = weights(model.gpt_neox)
        with fabric.init_module(empty_init=True):
            model.set_output_embeddings(nn.Linear(32, 51, bias=False))
        model = fabric.setup(model)
        assert_same_bits(weights(model.gpt_neox), before)
        assert continued(model).shape[1] > TOKENS.shape[1]

    forked().launch(run)
