import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.errors import InputError
from common.motion import data, evaluation, mixtures, pretrained, raster, submission
from common.motion.lyft import metrics, tracks
from tests.motion import helpers


def cost(paths, confidences, centres):
    distances = ((paths[:, :, None] - centres[:, None]) ** 2).sum(axis=(3, 4))
    return (confidences * distances.min(axis=2)).sum(axis=1)


def test_the_fit_is_as_close_as_the_best_of_all_groupings():
    chance = np.random.default_rng(0)
    paths = chance.normal(size=(200, 6, 1, 2)) * np.arange(50)[:, None]
    confidences, best = chance.dirichlet(np.ones(6), 200), np.inf
    for groups in itertools.product(range(3), repeat=6):
        if len(set(groups)) == 3:
            shares = confidences[:, None] * np.eye(3)[list(groups)].T
            centres = np.einsum("rkm,rmsa->rksa", shares / shares.sum(2, keepdims=True), paths)
            best = np.minimum(best, cost(paths, confidences, centres))
    ratios = cost(paths, confidences, mixtures.reduce(paths, confidences)[0]) / best
    assert (ratios < 1 + 1e-9).mean() > 0.9 and ratios.mean() < 1.01  # k-means may stop short.


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(4, 12), st.sampled_from([0.05, 1]))
def test_the_result_is_a_mixture_with_the_same_mean(seed, modes, evenness):
    chance = np.random.default_rng(seed)
    paths = chance.integers(-2, 3, (5, modes, 2, 2)).astype(float)  # Some are equal.
    confidences = chance.multinomial(20, chance.dirichlet([evenness] * modes), 5) / 20  # Some 0.
    means, shares = mixtures.reduce(paths, confidences)
    assert means.shape == (5, 3, 2, 2) and (shares >= 0).all() and (np.diff(shares) <= 0).all()
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    before, after = (
        np.einsum("rm,rmsa->rsa", *pair) for pair in ((confidences, paths), (shares, means))
    )
    np.testing.assert_allclose(after, before, atol=1e-9)


def test_a_model_pooled_with_itself_is_that_model():
    paths = np.random.default_rng(0).normal(size=(9, 3, 50, 2)).astype("float32") / 100 + 30
    shares = np.tile([0.6, 0.399, 0.001], (9, 1))
    means, found = mixtures.reduce(np.tile(paths, (1, 2, 1, 1)), np.tile(shares, 2) / 2)
    np.testing.assert_allclose(means, paths, atol=1e-5)
    np.testing.assert_allclose(found, shares)


def tiny(geometry=helpers.SMALL, **options):
    return pretrained.build_model(pretrained.open_checkpoint("tiny"), geometry, **options)


def test_each_model_gets_its_own_rasters_and_an_equal_share(motion_records):
    geometries, zarr = (
        (helpers.SMALL, raster.Geometry(16, 3.0, 0)),
        helpers.SCENES / "validate.zarr",
    )
    models = [tiny(own, modes=1, seed=seed) for seed, own in enumerate(geometries)]
    options = {"valid_chop_frames": 100, "workers": 1}
    sources = [data.open_splits([], zarr, fallback=own, **options)[1] for own in geometries]
    ensemble = evaluation.Ensemble(models, 8)
    pooled = helpers.joined(ensemble.over(sources[0]))
    assert (pooled["confidences"] == 0.5).all()
    for mode, (model, source) in enumerate(zip(models, sources, strict=True)):
        alone = model(helpers.everything(source)["image"])["paths"]
        np.testing.assert_allclose(pooled["paths"][:, mode], alone[:, 0], atol=1e-4)
    with pytest.raises(InputError, match=r"one of MODEL takes 5 x 16 x 16.*zarrs"):
        ensemble.evaluate(data.open_splits([], motion_records)[1])
    with pytest.raises(InputError, match="tiny has not been trained"):
        pretrained.open_ensemble(["tiny", "tiny"])
    with pytest.raises(InputError, match="can only predict"):
        pretrained.open_ensemble(["a", "b"], is_training=True)


@pytest.mark.parametrize("reduce", ["Mixture", "likeliest"])
def test_a_model_of_many_modes_is_scored_as_it_is_submitted(motion_records, tmp_path, reduce):
    source, model = data.open_splits([], motion_records)[1], tiny(modes=6)
    evaluator, rows = evaluation.Evaluator(model, 32, reduce), helpers.everything(source)
    evaluator.submit(source, tmp_path / "submission.csv")
    said = submission.read(tmp_path / "submission.csv")
    truth = tracks.to_world_axes(rows["target_positions"], rows["world_from_agent"])
    scores = metrics.score(said.offsets, said.weights, truth, rows["target_availabilities"])
    assert evaluator.evaluate(source).metrics["nll"] == pytest.approx(
        scores["nll"].mean(), rel=1e-4
    )
    assert evaluator(rows)["paths"].shape[1] == (6 if reduce == "likeliest" else 3)
