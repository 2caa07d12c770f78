"""An optimizer and schedules for fine-tuning. The rest of this folder serves `runs`."""

from common.training.optimizers import AdamW, InverseSquareRoot, warmup_cosine

__all__ = ["AdamW", "InverseSquareRoot", "warmup_cosine"]
