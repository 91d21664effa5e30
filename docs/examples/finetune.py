"""Fine-tune a language model on a text file. Run it again after a kill, and it goes on from its last checkpoint.

Needs `pip install transformers`.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from fabricore import Fabric


def block_losses(model, blocks):
    """The mean loss of each block's tokens."""
    logits = model(blocks[:, :-1], use_cache=False).logits
    return cross_entropy(logits.flatten(0, 1), blocks[:, 1:].flatten(), reduction="none").view(len(blocks), -1).mean(1)


def validate(fabric, model, loader):
    model.eval()
    with torch.no_grad():
        losses = torch.cat([fabric.gather_for_metrics(block_losses(model, blocks)) for blocks in loader])
    model.train()
    return losses.double().mean().item()


def load_blocks(tokenizer, path, length):
    """Training and validation blocks. The last tenth of the text is held out."""
    tokens = torch.tensor(tokenizer(path.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"])
    blocks = tokens[: len(tokens) // length * length].view(-1, length)
    if len(blocks) < 10:
        raise ValueError(f"{path} has {len(tokens)} tokens, and ten blocks need {10 * length}. Lower --block-size.")
    return blocks.tensor_split([len(blocks) - len(blocks) // 10])


def train(fabric, options):
    import transformers

    transformers.logging.disable_progress_bar()
    with fabric.rank_zero_first():
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model).train()
    train_blocks, held_out = load_blocks(tokenizer, options.text, options.block_size)

    fabric.seed_everything(0, verbose=False)
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=options.learning_rate))
    loader, validation_loader = fabric.setup_dataloaders(
        DataLoader(train_blocks, options.batch_size, shuffle=True), DataLoader(held_out, options.batch_size)
    )

    state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": fabric.rng, "step": 0}
    if fabric.broadcast(options.checkpoint.exists()):
        fabric.load(options.checkpoint, state)
        fabric.print(f"resumed at step {state['step']}")
    else:
        fabric.print(f"validation loss before: {validate(fabric, model, validation_loader):.6f}")

    while state["step"] < options.steps:
        for step in fabric.steps(loader, options.micro_batches):
            optimizer.zero_grad()
            for blocks in step:
                fabric.backward(block_losses(model, blocks).mean())
            norm = fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            state["step"] += 1
            if state["step"] % options.save_every == 0:
                fabric.save(options.checkpoint, state)
            fabric.print(f"step {state['step']}: loss {step.loss:.6f}, gradient norm {norm:.6f}")
            if state["step"] == options.steps:
                break
    return validate(fabric, model, validation_loader)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", default="2")
    parser.add_argument("--checkpoint", type=Path, default=Path("finetune.ckpt"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--micro-batches", type=int, default=4, help="for each step, over all ranks together")
    parser.add_argument("--batch-size", type=int, default=4, help="blocks in a micro-batch")
    parser.add_argument("--block-size", type=int, default=128, help="tokens")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    return parser.parse_args(arguments)


def main():
    options = parse()
    fabric = Fabric(accelerator=options.accelerator, strategy=options.strategy, devices=options.devices)
    print(f"validation loss after: {fabric.launch(train, options):.6f}")


if __name__ == "__main__":
    main()
