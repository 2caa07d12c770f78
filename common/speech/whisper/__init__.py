"""Fine-tune Whisper, and transcribe with it."""

from common.speech.whisper.evaluation import (
    GenerationEvaluator,
    long_audio_note,
    spelling_for_scores,
)
from common.speech.whisper.language import choose_language
from common.speech.whisper.packing import Packing
from common.speech.whisper.pretrained import (
    build_model,
    choose_tokenizer,
    export,
    is_whisper,
    load_export,
    open_checkpoint,
    refuse_unused,
)
from common.speech.whisper.screening import screen, usable
from common.speech.whisper.transcription import Transcriber

__all__ = [
    "GenerationEvaluator",
    "Packing",
    "Transcriber",
    "build_model",
    "choose_language",
    "choose_tokenizer",
    "export",
    "is_whisper",
    "load_export",
    "long_audio_note",
    "open_checkpoint",
    "refuse_unused",
    "screen",
    "spelling_for_scores",
    "usable",
]
