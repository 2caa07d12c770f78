"""Read a folder's tokenizer so that its ids do not depend on the version of transformers.

transformers takes only the vocabulary from `tokenizer.json`, and builds the rest by the rules of
its own version. Before 5.25 those leave out DeBERTa's SentencePiece character map, and a model is
often trained under one version and scored under another.
"""

import base64
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import normalizers

from common import hub
from common.files import json_files
from common.hub import tensor_files

_STAGES = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")


def read(folder: Path) -> Any:
    """Return the transformers tokenizer in `folder`. An export's splits as it did in training."""
    original = hub.read_tokenizer(folder, transformers.AutoTokenizer)
    if not hasattr(original, "backend_tokenizer"):
        return original
    if (path := folder / "tokenizer.json").is_file() and tensor_files.is_export(folder):
        stored = tokenizers.Tokenizer.from_file(str(path))
        for stage in _STAGES:
            setattr(original.backend_tokenizer, stage, getattr(stored, stage))
    elif type(original).__name__ == "DebertaV2Tokenizer" and (mapping := _character_map(folder)):
        steps: list[Any] = [normalizers.Lowercase()] if original.do_lower_case else []
        steps += [
            normalizers.Precompiled(mapping),
            normalizers.Strip(left=False, right=True),
            normalizers.Replace(tokenizers.Regex(" {2,}"), " "),
        ]
        original.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    return original


def _character_map(folder: Path) -> bytes:
    """Return the SentencePiece normalisation that the folder's tokenizer has, if it has one."""
    if (path := folder / "tokenizer.json").is_file():
        normalizer = json_files.read_object(path).get("normalizer") or {}
        maps = (
            step.get("precompiled_charsmap") for step in normalizer.get("normalizers", [normalizer])
        )
        return base64.b64decode(next(filter(None, maps), ""))
    from transformers.convert_slow_tokenizer import import_protobuf

    model = import_protobuf().ModelProto.FromString((folder / "spm.model").read_bytes())
    return bytes(model.normalizer_spec.precompiled_charsmap)
