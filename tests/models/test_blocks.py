"""A trace that blocks share computes what tracing each would, whatever was edited."""

import contextlib

import jax
import keras
import numpy as np
import pytest
import transformers

from common import compiled, training
from common.models import blocks, encoder_block
from common.self_test import families
from common.text.model import roberta
from tests import tiny_models


def deep(layers):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.RobertaConfig(**sizes, num_hidden_layers=layers, initializer_range=0.3)
    return roberta.RobertaClassifier(config)


def traced(model, batch):
    step = compiled.training_step(model, batch)
    return jax.jit(step.function).trace(step.state, step.batch)


def by_name(block):
    """Give a block a function of the user's, which goes by its name."""
    plain = block.call
    block.call = lambda *inputs, **options: plain(*inputs, **options) * int(block.name[-1])


def test_an_edited_block_is_traced_by_itself():
    model, (inputs, _, _) = deep(9), tiny_models.classifier()[1]
    model.blocks[2].scale = 2.0
    model.blocks[3].activation = keras.ops.tanh
    model.blocks[4].attention_norm.epsilon = 1.0
    model.blocks[5].expand.dtype_policy = "mixed_bfloat16"
    for block in model.blocks[6:8]:
        by_name(block)
    assert len(set(map(blocks._form, model.blocks))) == 7  # The first two and the last are plain.
    model.blocks[5].expand.dtype_policy = "float32"
    np.testing.assert_allclose(compiled.function(model, model)(inputs), model(inputs), atol=1e-4)


def test_sharing_changes_no_gradient(monkeypatch):
    def step():
        (model := deep(3)).compile(keras.optimizers.SGD(1.0), jit_compile=True)
        model.optimizer.build(model.trainable_variables)
        compiled.TrainingStep.of(model)(tiny_models.classifier()[1])
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    shared = step()
    monkeypatch.setattr(blocks, "sharing_traces", contextlib.nullcontext)
    np.testing.assert_allclose(shared, step(), atol=1e-5)


def test_a_step_traces_a_block_and_the_schedule_no_more_often_in_a_deeper_model(monkeypatch):
    calls, attend = [], encoder_block.attention.attend
    monkeypatch.setattr(encoder_block.attention, "attend", lambda *a: calls.append(1) or attend(*a))

    class Schedule(training.InverseSquareRoot):
        def __call__(self, step):
            calls.append(2)
            return super().__call__(step)

    def counts(layers):
        (model := deep(layers)).compile(training.AdamW(Schedule(0.1, 2)), jit_compile=True)
        calls.clear()
        traced(model, tiny_models.classifier()[1])
        return calls.count(1), calls.count(2)

    assert counts(2) == counts(6) == (2, 2)  # The last block computes only the first position.


@pytest.mark.parametrize("name", families.CASES)
def test_every_family_has_blocks_of_one_form(name):
    case = families.CASES[name].small()
    if name == "resnet-50":
        case.sizes["depths"] = [3, 1]
    model = case.build()
    found = [each for each in model._flatten_layers() if isinstance(each, blocks.RematBlock)]
    assert len(set(map(blocks._form, found))) < len(found)
