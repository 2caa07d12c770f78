"""The ResNet that predicts paths. `motion.pretrained` builds it from a checkpoint."""

from common.motion.model.resnet import MotionModel

__all__ = ["MotionModel"]
