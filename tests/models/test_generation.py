from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
import torch
import transformers

from common import compiled
from common.models.generation import Generator, sample
from common.text import generation
from tests import support
from tests.text import helpers

ROWS = helpers.random_ids(*range(3, 22))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A random model that ends often, so that rows and beams finish at different steps."""
    folder = tmp_path_factory.mktemp("t5")
    reference = helpers.save_t5(folder, "v1.1")
    with torch.no_grad():
        reference.lm_head.weight *= 4
        reference.lm_head.weight[12:] = 0
        reference.lm_head.weight[1] *= 2  # The end token.
    reference.save_pretrained(folder)
    return folder, reference


@pytest.mark.both_backends
@pytest.mark.parametrize(("beams", "penalty"), [(1, 1.0), (3, 1.0), (4, 0.0), (2, 2.0)])
def test_search_equals_transformers_token_for_token(saved, beams, penalty):
    folder, reference = saved
    decoding = generation.Decoding("beam" if beams > 1 else "greedy", beams, penalty)
    written = Generator(helpers.load_t5(folder)[0], 10, decoding)(helpers.as_batch(ROWS, 24))
    assert written == helpers.generate(reference, ROWS, 10, num_beams=beams, length_penalty=penalty)
    assert len(set(map(len, written))) > 1


def test_the_loop_ends_with_the_last_real_row(saved):
    folder, reference = saved
    written = helpers.generate(reference, ROWS, 10)
    ending = [row for row, tokens in zip(ROWS, written, strict=True) if tokens[-1] == 1]
    generate = Generator(helpers.load_t5(folder)[0], 200, generation.Decoding())
    generate(helpers.as_batch(ending, 24, 24))
    assert generate.steps == max(len(tokens) for tokens in written if tokens[-1] == 1)


@pytest.mark.parametrize("length", [4, 40])  # Short answers read the input unprojected.
def test_retiring_rows_on_several_devices_changes_no_token_and_moves_no_row(saved, length):
    folder, reference = saved
    rows = [*ROWS, *ROWS[::-1]][:32]
    with support.devices(2):
        generate = Generator(helpers.load_t5(folder)[0], length, generation.Decoding())
        written = generate(batch := helpers.as_batch(rows, 24))
        each = generate.program(batch)
        program = each.jitted.lower(each.state, compiled.distribute(each.batch)).compile().as_text()
    assert written == helpers.generate(reference, rows, length)
    assert program.count(" while(") >= 2 and "all-gather" not in program


def test_a_sample_depends_on_the_seed_and_the_row_alone(saved):
    def write(rows, seed, count, first=0):
        with support.devices(count):
            decoding = generation.Decoding("sample", top_k=5, top_p=0.9, seed=seed)
            generate = Generator(helpers.load_t5(saved[0])[0], 6, decoding)
            return generate(helpers.as_batch(rows, 24), positions=np.arange(len(rows)) + first)

    spread = write(ROWS[:16], 0, 8)
    assert spread[13:] == write(ROWS[13:16], 0, 1, first=13)
    assert spread == write(ROWS[:16], 0, 1)  # Where rows are retired.
    assert spread != write(ROWS[:16], 1, 1)


@pytest.mark.both_backends
@pytest.mark.parametrize(("top_k", "top_p", "temperature"), [(0, 1, 1), (4, 1, 2), (9, 0.7, 0.8)])
def test_sampling_has_the_distribution_of_transformers(top_k, top_p, temperature):
    logits = np.random.default_rng(0).normal(size=(1, 12)).astype("float32")
    expected = torch.tensor(logits) / temperature
    expected = transformers.TopKLogitsWarper(top_k or 12)(None, expected)
    expected = transformers.TopPLogitsWarper(top_p)(None, expected).softmax(-1)[0]

    draws = (np.arange(2000, dtype="float32") + 0.5) / 2000  # Evenly spread, so no luck is needed.
    decoding = generation.Decoding("sample", top_k=top_k, top_p=top_p, temperature=temperature)
    tokens = sample(*map(keras.ops.convert_to_tensor, (logits.repeat(2000, 0), draws)), decoding)
    np.testing.assert_allclose(np.bincount(tokens, minlength=12) / 2000, expected, atol=1e-3)


class Table(NamedTuple):
    """For each row, the logits of the token after each token."""

    logits: Any

    def of_rows(self, take):
        return Table(take(self.logits))


class Bigrams(keras.Model):
    """A decoder that is nothing like T5: its input is a table for each row."""

    padded, config = ("tables", "sizes"), SimpleNamespace(eos_token_id=3)

    def start_decoding(self, inputs, beams, length):
        return 0, Table(inputs["tables"]), keras.ops.zeros((len(inputs["sizes"]) * beams, 1))

    def decode_step(self, tokens, position, memory, cache):
        return keras.ops.matmul(keras.ops.one_hot(tokens, 4), memory.logits), cache


def test_any_decoder_can_generate_and_a_beam_finds_what_greed_misses():
    # 1 is likelier at first, but 1, end has 0.6 * 0.5 and 2, end has 0.4 * 0.9.
    chances = np.float32([[0, 0.6, 0.4, 0], [0, 0.25, 0.25, 0.5], [0, 0.05, 0.05, 0.9], [1] * 4])
    batch = {"tables": np.log(chances + 1e-9)[None], "sizes": np.int32([4])}
    assert Generator(Bigrams(), 5, generation.Decoding())(batch) == [[1, 3]]
    assert Generator(Bigrams(), 5, generation.Decoding("beam", 2, 0.0))(batch) == [[2, 3]]
