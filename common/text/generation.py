"""How T5 chooses its tokens: greedily, by sampling, or by beam search."""

from common.models.decoding import Decoding

__all__ = ["Decoding"]
