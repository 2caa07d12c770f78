import gc
import math
import re

import hypothesis
import jax
import numpy as np
import pytest
import transformers
from hypothesis import strategies as st

from common import compiled, runtime, training, weights
from common.errors import InputError
from common.hub import tensor_files
from common.models import lora, sharding
from common.models.generation import Generator
from common.runtime import compilations, layouts
from common.speech.model import wav2vec2
from common.text import generation
from common.text.model import roberta, t5
from common.training import model_state
from tests import support, tiny_models
from tests.models.test_steps import TRANSFORMERS, assert_equals_the_plain_step, plain

WIDTH, INNER, DEPTH = 64, 264, 4  # No other size in these models is INNER.


@hypothesis.given(st.lists(st.integers(1, 40), max_size=3), st.integers(2, 8))
def test_the_rule_takes_the_longest_axis_that_divides(shape, count):
    found = layouts.axis(jax.ShapeDtypeStruct(shape, "float32"), count)
    fitting = [size for size in shape if size % count == 0]
    assert shape[found] == max(fitting) if fitting else found is None
    assert layouts.axis(jax.ShapeDtypeStruct(shape, "uint32"), count) is None


@pytest.mark.parametrize("name", [*TRANSFORMERS, "decoder", "modern", "whisper"])
def test_sharding_changes_no_result(name):
    plain(name)
    saving = {"speech": {"rematerialise": True}, "text_to_text": {"accumulation_steps": 2}}
    with support.devices(8, sharded=True):
        assert_equals_the_plain_step(name, for_cpu=name == "classifier", **saving.get(name, {}))


def deep_model(name):
    """Return a model whose weights far outweigh its activations, and a batch."""
    batch = tiny_models.ALL[name]()[1]
    if name == "text_to_text":
        sizes = {"d_model": WIDTH, "d_kv": 32, "d_ff": INNER, "num_layers": DEPTH // 2}
        config = transformers.T5Config(**sizes, num_heads=2, vocab_size=9, decoder_start_token_id=0)
        return t5.T5(config, own_head=False, scaled=True), batch
    config = tiny_models.ALL[name]()[0].config
    config.update({"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": DEPTH})
    kind = wav2vec2.Wav2Vec2ForCTC if name == "speech" else roberta.RobertaClassifier
    return kind(config), batch


def as_compiled(program):
    lowered = program.jitted.lower(program.state, compiled.distribute(program.batch))
    return lowered.compile().as_text()


def transfers(program, model):
    """Return the compiled text, having checked that nothing but whole weights is gathered."""
    text = as_compiled(program)
    sizes = {math.prod(weight.shape) for weight in model.weights}
    for shape in re.findall(r"= \w+\[([\d,]*)\]\S* all-gather\(", text):
        assert math.prod(map(int, shape.split(","))) in sizes, shape
    assert "all-to-all" not in text and "collective-permute" not in text
    return text


def gathered_between_barriers(text):
    """Return, in the program's order, how many feed-forward kernels each stretch gathers."""
    kernel = rf"\[(?:{WIDTH},{INNER}|{INNER},{WIDTH})\]\S* all-gather\("
    counts = (len(re.findall(kernel, part)) for part in text.split(" opt-barrier("))
    return [count for count in counts if count]


@pytest.mark.parametrize(
    "name", ["text_to_text", *(pytest.param(n, marks=pytest.mark.slow) for n in TRANSFORMERS[::2])]
)
def test_weights_are_gathered_a_block_at_a_time_and_rows_stay_put(name):
    with support.devices(8, sharded=True):
        model, batch = deep_model(name)
        model.compile(training.AdamW(0.1, global_clipnorm=1.0), jit_compile=True)
        text = transfers(compiled.training_step(model, batch), model)
        # A block has two such kernels. Each is gathered on the way up, and again on the way down.
        assert gathered_between_barriers(text) == [2] * 2 * DEPTH

        state = [*model.weights, *model.optimizer.variables]
        held = sum(each.value.addressable_shards[3].data.nbytes for each in state)
        assert held == sharding.bytes_per_device(state) < sharding.bytes_per_device(state, 1) / 7.5


@pytest.mark.parametrize("method", ["greedy", "beam"])
def test_generating_gathers_a_block_at_a_time_and_writes_the_same(method):
    def generator():
        model, (inputs, _, _) = deep_model("text_to_text")
        generate = Generator(model, 4, generation.Decoding(method, beams=2))
        return generate, inputs

    generate, batch = generator()
    expected = generate(batch)
    with support.devices(8, sharded=True):
        generate, _ = generator()
        assert generate(batch) == expected and any(expected)
        text = as_compiled(generate.program(batch))
    assert gathered_between_barriers(text) == [2] * DEPTH


def test_lora_combines_with_sharding_and_accumulation():
    def train(**options):
        model, batch = tiny_models.classifier(for_cpu=False)
        lora.train_only(model, model.head.weights, rank=2)
        model.compile(training.AdamW(0.1, epsilon=0.1), jit_compile=True, **options)
        model.fit((batch for _ in range(3)), steps_per_epoch=3, shuffle=False, verbose=0)
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    expected = train()
    with support.devices(8, sharded=True):
        np.testing.assert_allclose(train(accumulation_steps=2), expected, atol=2e-6)


def test_loading_saving_and_exporting_leave_a_device_only_its_share(tmp_path):
    def held():
        shards = (shard for array in jax.live_arrays() for shard in array.addressable_shards)
        own = {s.data.unsafe_buffer_pointer(): s.data.nbytes for s in shards if s.device.id == 0}
        return sum(own.values())

    weights.save(deep_model("classifier")[0].weight_links(), tmp_path)
    tensors = tensor_files.read_folder(tmp_path)
    gc.collect()
    before, seen = held(), []
    with support.devices(8, sharded=True):
        model, _ = deep_model("classifier")
        model.compile(training.AdamW(0.1))
        state = model_state.variables(model)
        for action in (
            lambda: weights.load(model.weight_links(), tensors, source="a file"),
            lambda: model_state.restore(state, model_state.copy(state)),
            lambda: weights.save(model.weight_links(), tmp_path),
        ):
            action()
            seen.append(held() - before)
    assert 0 < max(seen) < model_state.size(list(state.values())) / 6
    assert all(
        (own == tensors[name]).all() for name, own in tensor_files.read_folder(tmp_path).items()
    )


def test_a_plain_call_is_one_program_and_draws_new_dropout():
    def calls():
        model, (inputs, _, _) = tiny_models.classifier()
        few = {name: rows[:3] for name, rows in inputs.items()}  # Eight devices cannot share them.
        return np.array([model(few, training=training) for training in (False, True, True)])

    expected = calls()
    with support.devices(8, sharded=True):
        np.testing.assert_allclose(calls(), expected, atol=1e-5)
        model, (inputs, _, _) = tiny_models.classifier()
        before = compilations.count
        model(inputs)
    assert compilations.count - before == 1 and (expected[1] != expected[2]).all()


def test_tensorflow_refuses_it():
    with pytest.raises(InputError, match=r"SHARD_WEIGHTS needs JAX.*BACKEND='jax'"):
        runtime.setup(backend="tensorflow", shard_weights=True)
