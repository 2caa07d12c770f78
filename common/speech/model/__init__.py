"""wav2vec2 and its CTC loss. `speech.pretrained` builds the model from a checkpoint."""

from common.speech.model.ctc import frames_needed
from common.speech.model.ctc import loss as ctc_loss
from common.speech.model.wav2vec2 import Wav2Vec2ForCTC, num_frames

__all__ = ["Wav2Vec2ForCTC", "ctc_loss", "frames_needed", "num_frames"]
