"""How long each agent of a scene was tracked, which decides whether it can be predicted."""

from common.motion.lyft.tracks import run_lengths

__all__ = ["run_lengths"]
