"""Say how to choose tokens, in our terms and in those of a transformers generation config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from common import parameters
from common.errors import InputError
from common.models import architecture

# What else changes the text of transformers' `generate`, with the values that change nothing.
_UNBUILT: architecture.Supported = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("min_new_tokens", "penalty_alpha", "token_healing"), (0,)),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), ([],)),
    **dict.fromkeys(("force_words_ids", "constraints", "sequence_bias", "stop_strings"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "dola_layers", "max_time"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), ()),
    "min_length": (0, 1),  # It counts the start token.
    "num_beam_groups": (1,),
    "early_stopping": (False, True),
}
_UNBUILT_IN_SAMPLING: architecture.Supported = {
    **dict.fromkeys(("num_beams", "typical_p"), (1,)),
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff"), (0,)),
}


@dataclass(frozen=True)
class Decoding:
    """How to choose tokens.

    Attributes:
        method: `greedy`, `beam` or `sample`.
        length_penalty: A finished beam's log-probability is divided by its length to this power.
        top_k: Sample from this many of the likeliest tokens. 0 means all.
        top_p: Of those, sample from the fewest whose probabilities add up to this.
        samples: How many attempts to make at each row that is predicted.
        early_stopping: Whether a beam search ends as soon as `beams` texts have.
    """

    method: str = "greedy"
    beams: int = 4
    length_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    seed: int = 0
    samples: int = 1
    early_stopping: bool = False

    def __post_init__(self) -> None:
        method = parameters.one_of("DECODING", self.method, ["greedy", "beam", "sample"])
        object.__setattr__(self, "method", method)
        parameters.at_least(1, BEAMS=self.beams, NUM_SAMPLES=self.samples)
        if self.samples > 1 and method != "sample":
            raise InputError(
                f"DECODING={method!r} would write the same text {self.samples} times. Set "
                "DECODING='sample', or NUM_SAMPLES=1."
            )
        parameters.at_least(0, TOP_K=self.top_k)
        parameters.at_least(0.001, TEMPERATURE=self.temperature)
        if not 0 < self.top_p <= 1:
            raise InputError(f"TOP_P={self.top_p} must be above 0 and at most 1.")

    def for_transformers(self) -> dict[str, Any]:
        """Return the arguments with which transformers' `generate` chooses tokens alike."""
        if self.method == "sample":
            cuts = {"top_k": self.top_k, "top_p": self.top_p}
            return {"do_sample": True, "temperature": self.temperature, **cuts}
        if self.method == "beam" and self.beams > 1:
            early = {"early_stopping": True} if self.early_stopping else {}
            return {"num_beams": self.beams, "length_penalty": self.length_penalty, **early}
        return {}

    def as_parameters(self) -> dict[str, Any]:
        """Return it by the names of notebook 04's parameters, for a run to store."""
        fields = ("beams", "top_k", "top_p", "temperature")
        return {"DECODING": self.method} | {name.upper(): getattr(self, name) for name in fields}


def fields_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Decoding` that a transformers generation config sets."""
    given = {name: value for name, value in settings.items() if value is not None}
    if given.get("do_sample"):
        cuts = {name: given[name] for name in given if name in ("temperature", "top_k", "top_p")}
        return {"method": "sample", "top_p": 1.0, **cuts}
    if given.get("num_beams", 1) > 1:
        return {
            "method": "beam",
            "beams": given["num_beams"],
            "length_penalty": given.get("length_penalty", 1.0),
            "early_stopping": given.get("early_stopping") is True,
        }
    return {"method": "greedy"}


def unbuilt(settings: Mapping[str, Any], end: int) -> dict[str, Any]:
    """Return what a generation config sets and is not built, for a model with this `end`."""
    sampling = _UNBUILT_IN_SAMPLING if settings.get("do_sample") else {}
    return architecture.unsupported(
        settings, {**_UNBUILT, **sampling, "eos_token_id": (end, [end])}
    )
