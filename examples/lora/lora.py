"""Tunes a Hugging Face text encoder with LoRA, to sort Wikipedia articles into DBPedia's 14 classes."""

import csv
from pathlib import Path

import numpy as np

import fedwitness

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def articles(path: Path, encoder: str = ENCODER, length: int = 24, train: int = 2000, test: int = 280):
    """Read random rows of DBPedia's train.csv and test.csv, as the numbers of their first `length` tokens."""
    from transformers import AutoTokenizer

    if path is None:
        raise ValueError("set data.path to a folder with DBPedia's train.csv and test.csv")
    tokenizer = AutoTokenizer.from_pretrained(encoder)

    def read(name: str, count: int) -> fedwitness.Samples:
        with (path / name).open(encoding="utf-8", newline="") as file:
            rows = list(csv.reader(file))
        rows = [rows[n] for n in np.random.default_rng(0).permutation(len(rows))[:count]]
        tokens = tokenizer([text for _, _, text in rows], max_length=length, truncation=True, padding="max_length")
        return fedwitness.Samples(np.array(tokens["input_ids"]), np.array([int(label) - 1 for label, _, _ in rows]))

    return fedwitness.DataSet(read("train.csv", train), read("test.csv", test), 14, vocabulary=len(tokenizer))


def classifier(classes: int, encoder: str = ENCODER, rank: int = 4, dtype: str = "float32"):
    """Build the frozen encoder with LoRA on its attention, and a linear layer on the mean of its outputs."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            pretrained = AutoModel.from_pretrained(encoder, dtype=getattr(torch, dtype))
            self.encoder = get_peft_model(pretrained, LoraConfig(r=rank, lora_alpha=2 * rank))
            self.head = torch.nn.Linear(pretrained.config.hidden_size, classes)

        def forward(self, tokens):
            is_text = tokens != self.encoder.config.pad_token_id
            states = self.encoder(input_ids=tokens, attention_mask=is_text).last_hidden_state.float()
            return self.head((states * is_text[..., None]).sum(1) / is_text.sum(1, keepdim=True))

    return Classifier()
