"""Embed a folder of text files across ranks. Needs `pip install transformers`."""

import argparse
from pathlib import Path

import torch

from fabricore import Fabric

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed(fabric, paths, model_name=MODEL, batch_size=16):
    """One unit vector for each file, in the order of `paths`. The model reads the first 256 tokens of a file."""
    import transformers

    transformers.logging.disable_progress_bar()
    # Rank 0 downloads, and the others then find the files in the cache.
    with fabric.rank_zero_first():
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        model = transformers.AutoModel.from_pretrained(model_name).to(fabric.device).eval()

    def tokenize(batch):
        texts = [Path(path).read_text(encoding="utf-8-sig", errors="replace") for path in batch]
        return dict(tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt"))

    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(paths, batch_size, collate_fn=tokenize))
    embeddings = []
    for tokens in fabric.progress(loader):
        with torch.no_grad():
            states = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        embeddings.append(fabric.gather_for_metrics(torch.nn.functional.normalize(states.sum(dim=1))).cpu())
    return torch.cat(embeddings)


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
    embeddings = Fabric(accelerator=options.accelerator, devices=options.devices).launch(embed, paths, options.model)
    torch.save({"paths": paths, "embeddings": embeddings}, options.output)
    print(f"Wrote {len(embeddings)} embeddings to {options.output}")


if __name__ == "__main__":
    main()
