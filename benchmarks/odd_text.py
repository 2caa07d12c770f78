"""Write a small DeBERTa-v3 and tables of text that its tokenizer must normalise."""

from pathlib import Path
from typing import Any

import pandas as pd
import sentencepiece
import transformers

from common import paths

# Ligatures, wide and circled letters, a loose accent, and spaces and marks that cannot be seen.
_ODD = (
    "\ufb01ne o\ufb03ce\u2026",
    "\uff4f\uff52\uff44\uff45\uff52 \u2460\u00b2",
    "cafe\u0301 \u00bd \u2122",
    "my\u00a0order\u200bis\u3000late",
    "\ufeffwhere\x07 is\u200e it",
    "  two\t\tgaps\n and \U0001f4e6 ",
)
_SPECIAL = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
_V3 = {
    **{"relative_attention": True, "position_buckets": 16, "max_relative_positions": -1},
    **{"norm_rel_ebd": "layer_norm", "share_att_key": True, "pos_att_type": "p2c|c2p"},
    **{"position_biased_input": False, "type_vocab_size": 0, "layer_norm_eps": 1e-7},
}


def write(folder: Path) -> None:
    """Write `deberta/`, which has no weights, `train.csv`, `test.csv` and a sample submission."""
    (model := folder / "deberta").mkdir(parents=True)
    files = (paths.samples(f"text/tickets_{split}.csv") for split in ("train", "test"))
    train, test = (pd.read_csv(file, keep_default_na=False) for file in files)
    special: dict[str, Any] = {}
    for number, (role, piece) in enumerate(_SPECIAL.items()):
        special |= {f"{role}_piece": piece, f"{role}_id": number}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(train["text"]),
        model_prefix=model / "spm",
        vocab_size=150,
        normalization_rule_name="nmt_nfkc",  # As the published model has.
        minloglevel=2,
        **special,
    )
    # Weights this large make every token count in the predictions, even before training.
    sizes = {"vocab_size": 160, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = {**_V3, **sizes, "num_attention_heads": 2, "initializer_range": 0.3}
    transformers.DebertaV2Config(**config).save_pretrained(model)
    for name, table in {"train": train, "test": test}.items():
        texts = [f"{_ODD[row % len(_ODD)]} {text}" for row, text in enumerate(table["text"])]
        table.assign(text=texts).to_csv(folder / f"{name}.csv", index=False)
    sample = paths.samples("text/tickets_sample_submission.csv")
    (folder / "sample_submission.csv").write_bytes(sample.read_bytes())
