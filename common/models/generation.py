"""Write a model's output a token at a time: greedily, by sampling, or by beam search.

The whole loop is one compiled program. It reuses each position's keys and values, and
ends as soon as every row of the batch has. When most rows have ended they are retired, and the
rest go on as a smaller batch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from common.models import backends, programs
from common.models.decoding import Decoding

Tensor = Any
_NEVER = -1e9
_SHRINK, _FEWEST_ROWS = 4, 8  # A device with fewer rows would gain little by retiring any.
State = dict[str, Any]
Advance = Callable[[State, State], State]  # From the state, and what no step changes.


class Memory(Protocol):
    """What a decoder reads at every step, such as its encoder's result."""

    def of_rows(self, take: Callable[[Tensor], Tensor]) -> "Memory":
        """Return the memory of the rows that `take` picks out of a tensor."""


class Decoder(Protocol):
    """What generation needs of a Keras model.

    Attributes:
        config: Has its `eos_token_id`.
        padded: The names of its padded input, and of that input's true lengths.
    """

    config: Any
    padded: Any

    def start_decoding(
        self, inputs: dict[str, Tensor], beams: int, length: int
    ) -> tuple[int, Memory, Any]:
        """Read a batch, to write up to `length` tokens for each of a row's `beams`.

        Returns:
            The token that the first step is given, the memory, and a cache: any nest of tensors
            whose first axis has the beams of each row in turn.
        """

    def decode_step(
        self, tokens: Tensor, position: Tensor, memory: Any, cache: Any
    ) -> tuple[Tensor, Any]:
        """Return the float32 logits that follow `tokens` `(batch, beams)`, and the new cache."""


class Generator:
    """Call it on a padded batch to get each row's new tokens.

    Args:
        suppressed: Tokens that are never written.
        suppressed_first: Tokens that never come first.
        is_scored: Whether to work out `log_probabilities` in greedy search and sampling too.

    Attributes:
        steps: How many times the loop ran for the batch that was read last.
        log_probabilities: The mean over each row's tokens, in that batch.
    """

    def __init__(
        self,
        model: Decoder,
        max_tokens: int,
        decoding: Decoding,
        *,
        suppressed: Sequence[int] = (),
        suppressed_first: Sequence[int] = (),
        is_scored: bool = False,
    ) -> None:
        self._model, self._length, self._decoding = model, max_tokens, decoding
        self._suppressed, self._is_scored = (suppressed, suppressed_first), is_scored
        self._end, self._lengths = model.config.eos_token_id, model.padded[1]
        search = self._beam_search if decoding.method == "beam" else self._one_sequence
        self._search = programs.function(model, search)
        self.steps, self.log_probabilities = 0, np.zeros(0)

    def __call__(
        self,
        inputs: Mapping[str, np.ndarray],
        positions: np.ndarray | None = None,
        attempt: int = 0,
    ) -> list[list[int]]:
        """Return each row's tokens, with the end token unless the limit came first."""
        return self.start(inputs, positions, attempt)()

    def start(
        self,
        inputs: Mapping[str, np.ndarray],
        positions: np.ndarray | None = None,
        attempt: int = 0,
    ) -> programs.Pending:
        """Give the devices a batch, and return what waits for its tokens.

        Args:
            inputs: The model's. A row that only fills the batch has the length 0.
            positions: Each row's place in the data, which seeds its sampling. A row then
                gets the same sample in any batch, on any number of devices.
            attempt: Each gives other samples.
        """
        wait = self._search.start(self._batch(inputs, positions, attempt))

        def read() -> list[list[int]]:
            written, self.log_probabilities, steps = wait()
            self.steps, end = int(steps.max()), self._end
            rows = written[:, : self.steps].tolist()
            return [row[: row.index(end) + 1] if end in row else row for row in rows]

        return read

    def program(self, inputs: Mapping[str, np.ndarray]) -> programs.Program:
        """Return what a call on a batch of this shape would compile."""
        return self._search.program("generate", self._batch(inputs, None, 0))

    def _batch(
        self, inputs: Mapping[str, np.ndarray], positions: np.ndarray | None, attempt: int
    ) -> dict[str, np.ndarray]:
        batch = {name: inputs[name] for name in self._model.padded}
        places = range(len(batch[self._lengths])) if positions is None else positions
        seeds = ([self._decoding.seed, place, attempt] for place in places)
        draws = [np.random.default_rng(seed).random(self._length, np.float32) for seed in seeds]
        return batch | {"draws": np.stack(draws)}

    def _start(self, batch: dict[str, Tensor], beams: int) -> tuple[State, State]:
        """Return the state that both searches share, and what no step changes."""
        rows = batch["draws"].shape[0]
        first, memory, cache = self._model.start_decoding(batch, beams, self._length)
        state = {
            "step": ops.zeros((), "int32"),
            "open": batch[self._lengths] > 0,
            "last": ops.full((rows, beams), first, "int32"),
            "written": ops.zeros((rows, beams, self._length), "int32"),
            "scores": ops.zeros((rows, beams), "float32"),
            "cache": cache,
        }
        return state, {"memory": memory, "draws": batch["draws"]}

    def _decode(self, state: State, given: State) -> tuple[Tensor, Any]:
        last, step, cache = (state[name] for name in ("last", "step", "cache"))
        return self._model.decode_step(last, step, given["memory"], cache)

    def _allowed(self, scores: Tensor, step: Tensor) -> Tensor:
        """Rule out the suppressed tokens. As in transformers, the others keep their scores."""
        if not any(self._suppressed):
            return scores
        never, first = (np.isin(np.arange(scores.shape[-1]), ids) for ids in self._suppressed)
        return ops.where(ops.where(step == 0, never | first, never), _NEVER, scores)

    def _finish(self, advance: Advance, state: State, given: State, *names: str) -> Any:
        """Run a search to its end. Return the best beam's part of each name, and the steps."""
        rows, devices = state["open"].shape[0], backends.jax_devices()
        spared = rows // devices // _SHRINK if rows // devices >= _FEWEST_ROWS else 0
        state = self._loop(advance, state, given, devices, spared)
        results = [state[name][:, 0] for name in names]
        if spared:
            # Each device keeps its own open rows, so that none has to move.
            has_ended = ops.cast(ops.logical_not(state["open"]), "int32")
            chosen = ops.argsort(ops.reshape(has_ended, (devices, -1)))[:, :spared]

            def kept(part: Tensor) -> Tensor:
                by_row = ops.reshape(part, (devices, rows // devices, -1, *part.shape[1:]))
                return ops.reshape(_pick(by_row, chosen), (-1, *part.shape[1:]))

            given = {"memory": given["memory"].of_rows(kept), "draws": kept(given["draws"])}
            state = keras.tree.map_structure(lambda p: kept(p) if len(p.shape) else p, state)
            state = self._loop(advance, state, given, devices, 0)
            is_from = ops.arange(rows // devices, dtype="int32")[None, :, None] == chosen[:, None]
            places = ops.argmax(ops.cast(is_from, "int32"), -1)

            def merged(name: str, early: Tensor) -> Tensor:
                later = _pick(ops.reshape(state[name][:, 0], (devices, spared, -1)), places)
                both = later, ops.reshape(early, later.shape)
                return ops.reshape(ops.where(ops.any(is_from, -1)[..., None], *both), early.shape)

            results = list(map(merged, names, results))
        return *results, ops.broadcast_to(state["step"], (rows,))

    def _loop(self, advance: Advance, state: State, given: State, devices: int, spared: int) -> Any:
        """Decode until no device has over `spared` rows open."""

        def going(state: State) -> Tensor:
            counts = ops.sum(ops.cast(ops.reshape(state["open"], (devices, -1)), "int32"), axis=1)
            return ops.logical_and(state["step"] < self._length, ops.max(counts) > spared)

        def body(state: State) -> tuple[State]:
            new = {**advance(state, given), "step": state["step"] + 1}
            # TensorFlow loses track of some shapes, and a loop's must not change.
            return (keras.tree.map_structure(lambda a, b: ops.reshape(a, b.shape), new, state),)

        return ops.while_loop(going, body, (state,))[0]

    def _write(self, written: Tensor, tokens: Tensor, step: Tensor) -> Tensor:
        here = ops.arange(self._length, dtype="int32") == step
        return ops.where(here, tokens[..., None], written)

    def _one_sequence(self, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        def advance(state: State, given: State) -> State:
            logits, cache = self._decode(state, given)
            logits, means = self._allowed(logits, state["step"]), state["scores"]
            if self._decoding.method == "sample":
                draws = ops.take(given["draws"], state["step"], axis=1)
                tokens = sample(logits[:, 0], draws, self._decoding)[:, None]
            else:
                tokens = ops.argmax(logits, axis=-1)
            if self._is_scored:
                chosen = _pick(logits[:, 0], tokens) - ops.logsumexp(logits, axis=-1)
                change = (chosen - means) / ops.cast(state["step"] + 1, "float32")
                means += ops.where(state["open"][:, None], change, 0.0)
            return {
                "open": ops.logical_and(state["open"], tokens[:, 0] != self._end),
                "last": tokens,
                "written": self._write(state["written"], tokens, state["step"]),
                "scores": means,
                "cache": cache,
            }

        return self._finish(advance, *self._start(batch, 1), "written", "scores")

    def _beam_search(self, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Search by the rules of transformers, so that an export gives the same text there."""
        beams = self._decoding.beams
        state, given = self._start(batch, beams)
        rows = state["last"].shape[0]
        # The beams start alike, so only the first may branch at the first step.
        state["scores"] = ops.tile(np.array([[0] + [_NEVER] * (beams - 1)], "float32"), (rows, 1))
        state["finished"] = state["written"]
        state["finished_scores"] = ops.full((rows, beams), _NEVER, "float32")

        def advance(state: State, given: State) -> State:
            (logits, cache), rows = self._decode(state, given), state["last"].shape[0]
            size = logits.shape[-1]
            totals = self._allowed(ops.log_softmax(logits), state["step"])
            totals += state["scores"][..., None]
            # Twice as many as needed, so that enough go on even if every beam ends here.
            scores, chosen = ops.top_k(ops.reshape(totals, (rows, -1)), 2 * beams)
            parents, tokens = chosen // size, chosen % size
            written = self._write(_pick(state["written"], parents), tokens, state["step"])
            length = state["step"] + 1
            ends = ops.logical_or(tokens == self._end, length == self._length)
            divisor = ops.cast(length, "float32") ** self._decoding.length_penalty

            eligible = ops.logical_and(ends[:, :beams], state["open"][:, None])
            rivals = ops.where(eligible, scores[:, :beams] / divisor, _NEVER)
            finished_scores, best = ops.top_k(
                ops.concatenate([state["finished_scores"], rivals], axis=1), beams
            )
            finished = ops.concatenate([state["finished"], written[:, :beams]], axis=1)

            scores, kept = ops.top_k(ops.where(ends, _NEVER, scores), beams)
            parents = _pick(parents, kept)

            def follow(part: Tensor) -> Tensor:
                return _pick(ops.reshape(part, (rows, beams, *part.shape[1:])), parents)

            may_improve = scores[:, 0] / divisor > finished_scores[:, -1]
            if self._decoding.early_stopping:
                may_improve = ops.logical_and(may_improve, finished_scores[:, -1] <= _NEVER)
            return {
                "open": ops.logical_and(state["open"], may_improve),
                "last": _pick(tokens, kept),
                "written": _pick(written, kept),
                "cache": keras.tree.map_structure(follow, cache),
                "scores": scores,
                "finished": _pick(finished, best),
                "finished_scores": finished_scores,
            }

        return self._finish(advance, state, given, "finished", "finished_scores")


def sample(logits: Tensor, draws: Tensor, decoding: Decoding) -> Tensor:
    """Choose a token for each row of `(batch, tokens)`, given its uniform draw from [0, 1)."""
    count = min(decoding.top_k or logits.shape[-1], logits.shape[-1])
    logits, tokens = ops.top_k(logits / decoding.temperature, count)
    probabilities = ops.softmax(logits)
    if decoding.top_p < 1:
        probabilities = ops.where(
            ops.cumsum(probabilities, axis=-1) - probabilities < decoding.top_p, probabilities, 0.0
        )
    running = ops.cumsum(probabilities, axis=-1)
    place = ops.sum(ops.cast(running < draws[:, None] * running[:, -1:], "int32"), axis=-1)
    return _pick(tokens, place[:, None])[:, 0]


def _pick(values: Tensor, choices: Tensor) -> Tensor:
    """Return `values[row, choices[row, i]]`, of shape `(batch, choices, ...)`."""
    index = ops.reshape(choices, (*choices.shape, *[1] * (len(values.shape) - 2)))
    picked = ops.take_along_axis(values, index, axis=1)
    return ops.reshape(picked, (*choices.shape, *values.shape[2:]))
