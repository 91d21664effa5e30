"""litgpt from PyPI, unedited, on a tiny model. Each run is a new interpreter, so these take `make test-projects`."""

import csv
import json
import os
import shutil

import pytest
import torch

from support import run_python, write_script

pytestmark = [pytest.mark.projects, pytest.mark.timeout(1800), pytest.mark.filterwarnings("ignore")]

SAMPLES, LENGTH = 4, 16
# Every step sees the whole dataset, so the order of samples, which depends on the number of ranks, does not matter.
COMMON = (
    f"--precision 32-true --logger_name csv --train.global_batch_size {SAMPLES} --train.micro_batch_size 1 "
    "--train.log_interval 1 --train.save_interval 2 --eval.interval 2 "
    "--eval.final_validation false --data.num_workers 0"
).split()
# Adam would hide gradients that are off by a factor, and magnify rounding errors.
OPTIMIZER = json.dumps({"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1, "momentum": 0.9}})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a checkpoint with a tokenizer, instructions of equal length, and blocks of tokens."""
    from litdata.streaming import Cache, TokensLoader
    from litgpt import GPT, Config
    from litgpt.utils import save_config
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("litgpt")
    for name in ("tiny", "instructions", "tokens"):
        (folder / name).mkdir()
    words = ["<unk>", "<eos>", *(f"w{number}" for number in range(30))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tiny/tokenizer.json"))
    (folder / "tiny/tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "tokenizer_class": ""}))
    config = Config(
        name="pythia-14m", block_size=128, vocab_size=32, padding_multiple=8, n_layer=2, n_head=2, n_embd=16
    )
    torch.manual_seed(0)
    torch.save(GPT(config).state_dict(), folder / "tiny/lit_model.pth")
    save_config(config, folder / "tiny")
    shutil.copytree(folder / "tiny", folder / "tiny-lora")
    samples = [{"instruction": f"w{n} w{n + 9}", "output": f"w{2 * n} w{n + 20} w{n}"} for n in range(SAMPLES)]
    for split in ("train", "val"):
        (folder / f"instructions/{split}.json").write_text(json.dumps(samples))
    cache = Cache(str(folder / "tokens"), chunk_size=LENGTH + 1, item_loader=TokensLoader(LENGTH + 1))
    for index in range(SAMPLES):
        cache[index] = torch.randint(32, (LENGTH + 1,), dtype=torch.int32)
    cache.done()
    cache.merge()
    return folder


def litgpt(folder, command, name, *arguments, devices=1, on_fabricore=True):
    """Run a command, and return its logged metrics by name and its last checkpoint's weights."""
    if command == "pretrain":
        options = (
            "pythia-14m --tokenizer_dir tiny --data LitData --data.data_path tokens --train.max_norm 0.5 "
            f"--train.max_seq_length {LENGTH} --train.max_tokens {4 * SAMPLES * LENGTH}"
        ).split()
        # The schedule goes by micro-batches, whose number depends on that of the ranks, so the rate is kept constant.
        options += ["--train.lr_warmup_steps=0", "--train.min_lr=0.1"]
        config = "block_size=128 vocab_size=32 padding_multiple=8 n_layer=2 n_head=2 n_embd=16 name=tiny".split()
        options += [f"--model_config.{entry}" for entry in config]
    else:
        options = "--data JSON --data.json_path instructions --train.max_steps 4 --train.epochs 9".split()
        options += ["--train.lr_warmup_steps=1"]
        # The LoRA script generates on rank 0 alone, which no sharded model can. It skips that if the text is too long.
        is_lora = command == "finetune_lora"
        options += (
            ["tiny-lora", "--eval.max_new_tokens=99", "--lora_dropout=0"]
            if is_lora
            else ["tiny", "--eval.max_new_tokens=2"]
        )
    out = folder / f"{command}-{name}"
    options += [*COMMON, "--optimizer", OPTIMIZER, "--devices", devices, "--out_dir", out, *arguments]
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    wrapper = ["-m", "fabricore.compat"] if on_fabricore else []
    run_python(*wrapper, "-m", "litgpt", command, *options, cwd=folder, env=variables, timeout=600)
    with max(out.rglob("metrics.csv")).open() as file:
        rows = list(csv.DictReader(file))
    metrics = {key: [float(row[key]) for row in rows if row.get(key)] for key in ("loss", "val_loss")}
    weights = torch.load(next((out / "final").glob("lit_model.pth")), weights_only=False)
    return metrics, weights.get("model", weights)


@pytest.mark.parametrize("command", ["finetune_lora", "finetune_full", "pretrain"])
def test_litgpt(folder, command):
    metrics, sharded = litgpt(folder, command, "two", devices=2)
    middle = "step-00000002" if command == "pretrain" else "step-000002"
    if command == "finetune_lora":
        # A sharded model draws other random matrices. They have not changed yet here, so one device starts from them.
        saved = torch.load(folder / f"{command}-two" / middle / "lit_model.pth.lora")["model"]
        start = {name: value for name, value in saved.items() if name.endswith("lora_A")}
        torch.save(torch.load(folder / "tiny/lit_model.pth") | start, folder / "tiny-lora/lit_model.pth")

    expected, weights = litgpt(folder, command, "lightning", on_fabricore=False)
    assert len(expected["val_loss"]) == 2 and expected["val_loss"][1] < expected["val_loss"][0]
    assert litgpt(folder, command, "one")[0] == expected
    torch.testing.assert_close(sharded, weights, rtol=1e-4, atol=1e-5)
    if command != "pretrain":
        # litgpt discards the result of `all_reduce` here. In pretraining it logs the loss of rank 0 alone.
        assert metrics["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-5)

    # The LoRA script cannot resume.
    if command != "finetune_lora":
        shutil.copytree(folder / f"{command}-two" / middle, folder / f"{command}-resumed" / middle)
        rest, resumed = litgpt(folder, command, "resumed", "--resume", "true", devices=2)
        assert rest["val_loss"] == pytest.approx(metrics["val_loss"][1:], rel=1e-5)
        torch.testing.assert_close(resumed, sharded)


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_a_module_whose_ranks_do_not_run_it_again(strategy, tmp_path):
    write_script(tmp_path, "from lightning.fabric import Fabric", "beside.py")
    source = """
        import sys
        from lightning import Fabric

        class Trainer(Fabric):
            def run(self, number):
                import beside
                assert isinstance(self, beside.Fabric) and beside.Fabric.__module__.startswith("fabricore")
                return self.all_reduce(number, reduce_op="sum").item()

        sys.exit(Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1]).run(21))
    """
    write_script(tmp_path, source)
    done = run_python("-m", "fabricore.compat", "-m", "script", strategy, cwd=tmp_path, check=False, timeout=300)
    assert done.returncode == 42 and "popen" not in done.stderr, done.stderr
