"""Pick one language of an MMS checkpoint, which has adapter layers and a head for each of many.

Its `vocab.json` holds a vocabulary for each language, and `adapter.<language>.safetensors` that
language's layers. `model.safetensors` has the shared weights, and one default language's layers.
"""

import copy
import re
from pathlib import Path
from typing import Any, NamedTuple

from common import hub, parameters
from common.errors import InputError
from common.files import json_files
from common.hub import tensor_files

WIDTH = 16  # As in the published checkpoints.


class Selection(NamedTuple):
    """The language to train or transcribe. The default is for a model with no such choice.

    Attributes:
        start: The language whose vocabulary, head and adapter layers are loaded, if any.
        file: Holds those, unless the model's own file does.
    """

    name: str = ""
    start: str = ""
    file: Path | None = None

    @property
    def is_new(self) -> bool:
        """Whether the checkpoint has yet to learn this language."""
        return self.name != self.start


def vocabularies(folder: Path) -> dict[str, dict[str, int]]:
    """Return each language's tokens, or nothing unless `vocab.json` is nested."""
    path = folder / "vocab.json"
    stored = json_files.read_object(path, "MODEL") if path.is_file() else {}
    return stored if all(isinstance(entry, dict) for entry in stored.values()) else {}


def choose(model: str, folder: Path | None, asked: str) -> Selection:
    """Return the language that `ADAPTER` names, or the only one, and say if it is new."""
    if (asked := asked.strip()) and not re.fullmatch(r"[A-Za-z0-9][\w-]*", asked, re.ASCII):
        raise InputError(f"ADAPTER={asked!r} is not a language code. Set it to one such as 'ben'.")
    known = list(vocabularies(folder)) if folder else []
    if not (folder and known):
        return Selection(asked)
    first = ", ".join([*known[:8], "…"] if known[8:] else known)
    listed = f"{len(known):,} languages: {first}"
    if not asked and len(known) > 1:
        raise InputError(
            f"{model} has adapters for {listed}. Set ADAPTER to one of them, or to teach it "
            "another, to that one's code. MMS uses ISO 639-3 codes, such as 'ben' for Bengali."
        )
    settings = folder / "tokenizer_config.json"
    default = json_files.read_object(settings).get("target_lang") if settings.is_file() else None
    default = known[0] if len(known) == 1 else default if default in known else ""
    name = {code.lower(): code for code in known}.get(asked.lower(), asked or known[0])
    if name not in known:
        print(
            f"ADAPTER={name!r} is new to {model}, which has {listed}."
            f"{parameters.suggest(name, known)}"
        )
        return Selection(name, default)
    if not (file := hub.adapter_file(model, folder, name)) and name != default:
        raise InputError(
            f"{folder} has a vocabulary for ADAPTER={name!r}, and no {hub.ADAPTER.format(name)}. "
            "Add that file, or for an offline kit, make it again with this ADAPTER."
        )
    return Selection(name, name, file)


def configured(config: Any, model: str, folder: Path | None, choice: Selection) -> Any:
    """Return the config with adapter layers if they are asked for, and the starting head's size."""
    if not choice.name:
        return config
    if not config.do_stable_layer_norm:
        raise InputError(
            f"ADAPTER={choice.name!r} needs a model of MMS's or XLS-R's form, and {model} is not "
            "one. Clear ADAPTER. To train few weights, set LORA_RANK."
        )
    config = copy.deepcopy(config)
    config.adapter_attn_dim = config.adapter_attn_dim or WIDTH
    if choice.file:  # Its vocabulary may list tokens that the head never scored.
        if "lm_head.bias" not in (tensors := tensor_files.read_file(choice.file)):
            raise InputError(f"{choice.file} has no lm_head. Check MODEL and ADAPTER.")
        config.vocab_size = len(tensors["lm_head.bias"])
        ids = vocabularies(folder)[choice.start] if folder else {}
        config.pad_token_id = ids.get("<pad>", ids.get("[PAD]", config.pad_token_id))
    return config
