"""On one CPU, a step skips an embedding's unused rows and the logits of padding."""

import jax
import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import compiled, training
from common.models import adam, layers, shortcuts
from tests import tiny_models


@pytest.fixture
def always(monkeypatch):
    """Take the shortcuts in a table of any size."""
    monkeypatch.setattr(shortcuts, "LARGE_TABLE", 0)
    monkeypatch.setattr(shortcuts, "_FEW_IDS", np.inf)


def program(model, batch):
    step = compiled.training_step(model, batch)
    return str(jax.make_jaxpr(step.function)(step.state, batch))


@pytest.mark.parametrize(("name", "mark"), [("classifier", " sort["), ("text_to_text", " cond[")])
def test_a_shortcut_changes_no_result(name, mark, request):
    model, batch, losses, moved = tiny_models.two_steps(name)
    assert mark not in program(model, batch)
    request.getfixturevalue("always")
    model, batch, short_losses, short_moved = tiny_models.two_steps(name)
    assert mark in program(model, batch)
    np.testing.assert_allclose(short_losses, losses, rtol=1e-5)
    np.testing.assert_allclose(short_moved, moved, atol=2e-6)


def test_another_optimizer_or_loss_gets_whole_gradients_and_logits(always):
    model, batch = tiny_models.classifier()
    for optimizer in (keras.optimizers.AdamW(), training.AdamW(0.1, clipnorm=1.0)):
        model.compile(optimizer)
        assert " sort[" not in program(model, batch)
    model, batch = tiny_models.text_to_text()
    model.compile(training.AdamW(0.1), loss=lambda targets, logits: logits.mean(axis=(1, 2)))
    assert " cond[" not in program(model, batch)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 4), min_size=6, max_size=6), st.booleans())
def test_adam_treats_rows_as_the_dense_gradient_that_they_add_up_to(ids, is_used_elsewhere):
    chance = np.random.default_rng(ids)
    state, rows = jax.numpy.asarray(chance.random((3, 5, 2))), chance.normal(size=(6, 2))
    dense = jax.numpy.asarray(chance.normal(size=(5, 2)) * is_used_elsewhere)
    whole = np.array(dense)
    np.add.at(whole, ids, rows)
    sparse = adam.RowGradient.of(dense, jax.numpy.asarray(ids), jax.numpy.asarray(rows))
    found, expected = (
        adam.update(list(state), *adam.clip([each], 0.5), 0.1, 2, (0.9, 0.8, 0.1, 0.2, 1e-7))
        for each in (sparse, whole)
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_rows_that_cancel_the_dense_gradient_leave_the_weights_finite():
    dense = jax.numpy.asarray(np.random.default_rng(0).normal(size=(50, 20)))
    sparse = adam.RowGradient.of(dense, jax.numpy.arange(50), dense * -1.00001)
    weight, _, velocity = adam.update([dense * 0] * 3, sparse, 0.1, 0, (0.9, 0.8, 0.1, 0.2, 1e-7))
    assert np.isfinite(weight).all()
    np.testing.assert_allclose(velocity, 0, atol=1e-6)


def test_scores_are_whole_at_any_number_of_wanted_positions(always):
    chance, layer = np.random.default_rng(0), layers.Embedding(5, 3, "table")
    layer.table.assign(table := chance.normal(size=(5, 3)))
    hidden, scores = chance.normal(size=(2, 5, 3)).astype("float32"), jax.jit(layer.scores)
    for count in range(11):
        wanted = chance.permutation(10).reshape(2, 5) < count
        found = np.asarray(scores(hidden, wanted))
        np.testing.assert_allclose(found[wanted], (hidden @ table.T)[wanted], atol=1e-5)
        assert found.any(axis=-1).sum() == min(size for size in (3, 5, 10) if size >= count)
