"""wav2vec2, its CTC loss, and Whisper. `pretrained` and `whisper` build them from checkpoints."""

from common.speech.model.ctc import frames_needed
from common.speech.model.ctc import loss as ctc_loss
from common.speech.model.wav2vec2 import Wav2Vec2ForCTC, num_frames
from common.speech.model.whisper import Whisper, log_mel

__all__ = ["Wav2Vec2ForCTC", "Whisper", "ctc_loss", "frames_needed", "log_mel", "num_frames"]
