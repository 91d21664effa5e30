"""The manual's samples and examples, at a small size."""

import copy
import inspect
import os
import re
import runpy
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from fabricore.cli import main
from fabricore.errors import DesyncError, RankDiedError
from recipes import batch, make_net, sgd, weights
from support import ROOT, cpu_fabric, run_python, without_gloo_lines, write_script

EXAMPLES = ROOT / "docs/examples"
SAMPLES = {
    page.name: samples
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if page.name != "tutorial.md" and (samples := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("page", SAMPLES)
def test_the_samples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "fabricore.strategies.registry._factories", dict(sys.modules["fabricore.strategies.registry"]._factories)
    )
    # Only where it is needed, because a changed environment costs a new fork server.
    if "wandb" in "".join(SAMPLES[page]).lower():
        for kind in ("CACHE", "CONFIG", "DATA"):
            monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path))
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    names = {"__name__": "sample"}
    for sample in SAMPLES[page]:
        if torch.__version__ < "2.9" and re.search(r'fully_shard|"fsdp"', sample):
            pytest.skip("FSDP needs torch 2.9")
        if torch.__version__ < "2.13" and "PipelineStage" in sample:
            pytest.skip("the pipeline recipe needs torch 2.13")
        if "@hydra.main" in sample:
            Path("sample.py").write_text(sample)
            run_python("sample.py", "--multirun", "lr=0.1,0.2")
            assert len(list(Path("multirun").glob("*/*/*/.hydra"))) == 2
        elif "fabric.launch()" in sample or "\ndef test_" in sample:
            Path("test_sample.py").write_text(sample)
            done = run_python(*(["-m", "pytest"] if "\ndef test_" in sample else []), "test_sample.py")
            assert "Traceback" not in done.stderr
        else:
            exec(compile(sample, page, "exec"), names)


def recipe(word):
    """The variables that the recipe with this word leaves."""
    shared, *recipes = SAMPLES["recipes.md"]
    (sample,) = [sample for sample in recipes if word in sample]
    exec(compile(shared + sample, "recipes.md", "exec"), names := {"__name__": "sample"})
    return names


def test_the_best_model_and_the_early_stop_are_those_of_plain_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = recipe("patience")
    x, y = map(torch.stack, zip(*names["rows"], strict=True))
    torch.manual_seed(0)
    model, losses, models = torch.nn.Linear(8, 1), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    while not losses or min(losses) in losses[-3:]:
        for rows in (slice(0, 8), slice(8, 16)):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        losses.append(torch.nn.functional.mse_loss(model(x[16:]), y[16:]).item())
        models.append(weights(model))
    assert 5 < len(losses) < 30

    # A run that is cut off just after its best epoch, and goes on with another number of ranks.
    shutil.rmtree("latest")
    cpu_fabric(1, "auto").launch(names["fit"], names["rows"], epochs=len(losses) - 2)
    resumed = cpu_fabric().launch(names["fit"], names["rows"])
    for best, last_epoch in [(names["best_model"], names["last_epoch"]), resumed]:
        assert last_epoch == len(losses)
        torch.testing.assert_close(weights(best), models[-4])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the pipeline recipe needs torch 2.13")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_the_pipeline_trains_as_plain_torch_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = recipe("PipelineStage")
    untrained = names["layers"]
    model = torch.nn.Sequential(*copy.deepcopy(untrained))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in names["batches"]:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(weights(names["trained"]), weights(model))

    def load(fabric):
        fabric.load("stages.pt", {"part": untrained[fabric.global_rank]})
        return untrained[fabric.global_rank]

    torch.testing.assert_close(weights(torch.nn.Sequential(*cpu_fabric().launch_all(load))), weights(model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.distributed(world_size=2)
def test_the_table_for_users_of_accelerate(fabric, tmp_path):
    import accelerate

    accelerator, rank = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), fabric.global_rank
    theirs = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/accelerate.md").read_text(), re.M)
    known = {*dir(accelerate), *dir(accelerate.utils), *dir(accelerator)}
    known |= {"accelerate", *inspect.signature(accelerate.Accelerator).parameters}
    assert {name for cell in theirs for name in re.findall(r"`(\w+)", cell)} <= known

    mine = torch.full((2,), rank + 1.0)
    assert accelerator.reduce(mine).tolist() == (2 * fabric.all_reduce(mine)).tolist() == [3, 3]
    assert accelerator.gather(mine).tolist() == torch.cat(fabric.gather_all_tensors(mine)).tolist()
    assert (accelerate.utils.gather_object([rank]), fabric.all_gather_object([rank])) == ([0, 1], [[0], [1]])

    def make():
        model = make_net()
        return model, sgd(model), torch.utils.data.DataLoader(list(zip(*batch(0), strict=True)))

    model, optimizer, loader = make()
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.save_state(tmp_path)
    accelerator.wait_for_everyone()

    ours, our_optimizer, loader = make()
    ours, our_optimizer = fabric.setup(ours, our_optimizer)
    for step in fabric.steps(fabric.setup_dataloaders(loader), micro_batches=2 * 2):
        our_optimizer.zero_grad()
        for x, y in step:
            fabric.backward(ours.loss(x, y))
        our_optimizer.step()
    assert scheduler.scheduler.last_epoch == 2 * (step.index + 1) == 6
    torch.testing.assert_close(weights(ours), weights(accelerator.unwrap_model(model)))

    loaded, its_optimizer, _ = make()
    fabric.load_raw(tmp_path / "model.safetensors", loaded)
    fabric.load_raw(tmp_path / "optimizer.bin", its_optimizer)
    torch.testing.assert_close(weights(loaded), weights(ours))
    torch.testing.assert_close(its_optimizer.state_dict()["state"], our_optimizer.state_dict()["state"])


def apply_diff(text, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def test_the_tutorial_step_by_step(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(python|diff)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S)
    script, reports = "", []
    for kind, text in blocks:
        if "def test_" in text:
            Path("test_train.py").write_text(text)
            assert "2 passed" in run_python("-m", "pytest").stdout
            continue
        Path("train.py").write_text(script := text if kind == "python" else apply_diff(script, text))
        exec(compile(script, "train.py", "exec"), {"__name__": "__main__"})
        output = capsys.readouterr().out
        reports.append((output.count("epoch"), *map(int, re.search(r"(\d+) of (\d+) right", output).groups())))
    # The last step finds the checkpoint of two ranks, and evaluates it on one.
    assert [(epochs, total) for epochs, _, total in reports] == [(3, 201), (3, 101), *[(3, 201)] * 3, (0, 201)]
    assert reports[0][1] > 190 and reports[3][1] == reports[4][1] == reports[5][1] > 190


def test_the_readmes_error_is_real(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, source, message = re.findall(r"^```(?:py|text)\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    with pytest.raises(DesyncError) as caught:
        runpy.run_path(str(write_script(tmp_path, source, "train.py")), run_name="__main__")
    assert f"DesyncError: {caught.value}\n" == message


@pytest.mark.slow
def test_the_readmes_report_is_real(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["compare", str(EXAMPLES / "mean_of_means.py")]) == 1
    report = capsys.readouterr().out
    assert report in (ROOT / "README.md").read_text()


def test_digits_reports_what_one_process_would(capsys):
    digits = example("digits")
    digits["main"]()
    alone = cpu_fabric(1, "single_device").launch(digits["train_and_evaluate"], *digits["load_data"]())
    correct = sum(record.label == record.predicted for record in alone)
    reported = re.search(r"accuracy: (\d+)/449", capsys.readouterr().out)
    # Rounding differs between one rank and two, which can tip a close call.
    assert correct > 425 and abs(int(reported[1]) - correct) <= 2


def test_a_users_test_file(tmp_path):
    shutil.copy(EXAMPLES / "test_metrics.py", tmp_path)
    assert "4 passed" in run_python("-m", "pytest", "-q", cwd=tmp_path).stdout


def test_a_users_strategy_from_its_own_package(tmp_path, monkeypatch):
    assert len((EXAMPLES / "local_sgd/fabricore_local_sgd.py").read_text().splitlines()) < 60
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=EXAMPLES / "local_sgd")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")

    def train(fabric):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(model.weight, 100 * fabric.global_rank)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))
        weights = []
        for _ in range(5):
            optimizer.zero_grad()
            fabric.backward(model(torch.tensor([-1.0 - fabric.global_rank])).sum())
            optimizer.step()
            weights.append(model.weight.item())
        return weights

    assert cpu_fabric(strategy="local_sgd").launch_all(train) == [[1, 2, 3, 6, 7], [2, 4, 6, 6, 8]]


def downloaded(name):
    """A folder with the model, so that the ranks make no requests."""
    hub = pytest.importorskip("huggingface_hub")
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    try:
        (folder,) = {os.path.dirname(hub.hf_hub_download(name, file)) for file in files}
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error!r}")
    return folder


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_embeddings_equal_those_of_one_process(tmp_path, capsys):
    embed = example("embed")
    folder = downloaded(embed["MODEL"])
    import transformers

    texts = ["The cat sat.", "", "Ranks talk. " * 200, "Où est la gare ?", "A kitten was sitting."]
    paths = [tmp_path / f"{index}.txt" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    embeddings = embed["embed"](cpu_fabric(), paths, folder, batch_size=2)
    assert capsys.readouterr().err.count("| 0/3") == 1

    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    with torch.no_grad():
        states = [model(**tokenizer(text, truncation=True, max_length=256, return_tensors="pt"))[0] for text in texts]
    expected = torch.nn.functional.normalize(torch.cat([state.mean(dim=1) for state in states]))
    torch.testing.assert_close(embeddings, expected, atol=1e-5, rtol=0)


@pytest.mark.timeout(400)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.slow
def test_fine_tuning_validates_exactly_and_resumes_after_a_kill(strategy, tmp_path, capsys):
    folder = downloaded("distilbert/distilgpt2")
    import transformers

    # The real tokenizer and the first of the real layers, cut down to the width of one head.
    tokenizer, whole = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    )
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder, n_layer=1, n_head=1, n_embd=64)
    )
    wide = whole.state_dict()
    model.load_state_dict({key: wide[key][tuple(map(slice, value.shape))] for key, value in model.state_dict().items()})
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text((ROOT / "LICENSE").read_text()[:1900])

    finetune = example("finetune")
    train = finetune["train"]
    flags = f"{tmp_path}/text --model {tmp_path}/model --steps 4 --save-every 2 --block-size 16 --batch-size 2"

    def run(function, checkpoint):
        options = finetune["parse"](f"{flags} --learning-rate 1e-3 --checkpoint {tmp_path / checkpoint}".split())
        fabric = cpu_fabric(strategy=strategy)
        return fabric.launch(function, options), without_gloo_lines(capsys.readouterr().out)

    def killed_at_step_3(fabric, options):
        fabric.print = lambda text: text.startswith("step 3") and os.kill(os.getpid(), signal.SIGKILL)
        train(fabric, options)

    loss, log = run(train, "unbroken")
    held_out = finetune["load_blocks"](tokenizer, tmp_path / "text", 16)[1]
    assert len(held_out) % 2
    with torch.no_grad():
        before = model.eval()(held_out, labels=held_out).loss.item()
    assert float(re.search(r"before: (\S+)", log)[1]) == pytest.approx(before, rel=1e-5) and loss < before

    with pytest.raises(RankDiedError):
        run(killed_at_step_3, "broken")
    resumed_loss, resumed_log = run(train, "broken")
    assert resumed_log.splitlines() == ["resumed at step 2", *log.splitlines()[-2:]] and resumed_loss == loss


@pytest.mark.slow
def test_a_real_model_is_tuned_in_shards_and_exported(tmp_path, capsys):
    sharded = example("sharded_model")
    folder = downloaded(sharded["MODEL"])
    import transformers

    sharded["main"]([str(tmp_path), "--model", str(folder)])
    assert capsys.readouterr().out.endswith(f"{sharded['PROMPT']}{sharded['ANSWER']}\n")
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path)(sharded["PROMPT"] + sharded["ANSWER"]).input_ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([prompt])).logits
    assert logits[0, -3:-1].argmax(1).tolist() == prompt[-2:]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_preempted_run_ends_with_the_bits_of_an_unbroken_one(strategy, tmp_path):
    train = example("preemptible")["train"]

    def job(fabric, folder, interrupts):
        def after_step(step):
            if fabric.global_rank == 1 and (number := interrupts.get((fabric.restart_count, step))):
                signal.raise_signal(number)

        return train(fabric, tmp_path / folder, 50, 10, after_step)

    fabric = cpu_fabric(2, strategy, max_restarts=1)
    unbroken = fabric.launch(job, "unbroken", {})
    assert fabric.launch(job, "broken", {(0, 13): signal.SIGUSR1}) is None
    resumed = fabric.launch(job, "broken", {(0, 41): signal.SIGKILL})
    assert all(map(torch.equal, unbroken.parameters(), resumed.parameters()))
    assert sorted(os.listdir(tmp_path / "broken")) == ["step-00000040.ckpt", "step-00000050.ckpt"]
