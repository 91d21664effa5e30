"""Embed a folder of text files across ranks. Needs `pip install transformers`."""

import argparse
from pathlib import Path

import torch

from fabricore import Fabric

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def load_model(fabric, model_name):
    import transformers

    transformers.logging.disable_progress_bar()
    # Rank 0 downloads, and the others then find the files in the cache.
    with fabric.rank_zero_first():
        fabric.local.tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        fabric.local.model = transformers.AutoModel.from_pretrained(model_name).to(fabric.device).eval()


@torch.no_grad()
def embed_batch(fabric, paths):
    texts = [Path(path).read_text(encoding="utf-8-sig", errors="replace") for path in paths]
    tokens = fabric.local.tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    tokens = tokens.to(fabric.device)
    states = fabric.local.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
    return torch.nn.functional.normalize(states.sum(dim=1))


def embed(fabric, paths, model_name=MODEL, batch_size=16):
    """One unit vector for each file, in the order of `paths`. The model reads the first 256 tokens of a file."""
    batches = [paths[start : start + batch_size] for start in range(0, len(paths), batch_size)]
    with fabric.start() as ranks:
        ranks.run(load_model, model_name)
        return torch.cat(list(fabric.progress(ranks.map(embed_batch, batches), total=len(batches))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for *.txt, subfolders too")
    parser.add_argument("--output", type=Path, default=Path("embeddings.pt"))
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", default="2")
    options = parser.parse_args()
    paths = sorted(map(str, options.folder.rglob("*.txt")))
    if not paths:
        parser.error(f"there is no .txt file in {options.folder}")
    embeddings = embed(Fabric(accelerator=options.accelerator, devices=options.devices), paths, options.model)
    torch.save({"paths": paths, "embeddings": embeddings}, options.output)
    print(f"Wrote {len(embeddings)} embeddings to {options.output}")


if __name__ == "__main__":
    main()
