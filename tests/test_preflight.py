import json

import jax
import numpy as np
import pytest

from common import compiled, preflight, runtime
from common.models.generation import Generator
from common.runtime import tpu_compiler
from common.text import generation
from tests import support, tiny_models

pytestmark = pytest.mark.usefixtures("optimised")
DECODINGS = ["greedy", "beam", "sample"]
MACHINE = runtime.Runtime("jax", "cpu", "TPU v5e", 8, "bfloat16", 0, "local", {}, 1, "v5e-8")


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(tpu_compiler, "is_installed", lambda: False)


def as_on_a_tpu(name, **options):
    """Return a model, a training batch, and its programs that evaluate and generate."""
    with support.bfloat16():
        model, batch = tiny_models.compiled_model(name, for_cpu=False, **options)
    others = [compiled.function(model, model).program("evaluate", batch[0])]
    for method in DECODINGS if name in ("text_to_text", "whisper") else []:
        generate = Generator(model, 4, generation.Decoding(method, beams=2))
        others.append(generate.program(batch[0]))
    return model, batch, others


@pytest.mark.parametrize("saving", [False, True], ids=["plain", "saving memory"])
@pytest.mark.parametrize("name", tiny_models.ALL)
def test_every_step_lowers_for_a_tpu(name, saving):
    passes = 2 if saving and name != "motion" else 1
    model, batch, others = as_on_a_tpu(name, rematerialise=saving, accumulation_steps=passes)
    products = []
    for program in [preflight.training_step(model, batch), *([] if saving else others)]:
        exported = jax.export.deserialize(bytearray(preflight.lower(program).program))
        text = exported.mlir_module()
        assert exported.platforms == ("tpu",) and "xbf16>" in text
        # On a CPU, wav2vec2's grouped convolution becomes a matrix product.
        assert ("feature_group_count = 2" in text) == (name == "speech")
        assert "stablehlo.while" in text or program.name != "generate"
        products.append(text.count("stablehlo.dot_general") + text.count("stablehlo.convolution"))
    assert saving or products[0] > 2 * products[1] > 0  # A gradient doubles each product.


def test_a_step_that_a_tpu_cannot_run_is_caught(tmp_path, no_compiler):
    model, batch = tiny_models.compiled_model("classifier")
    eigenvalues = compiled.function(model, jax.numpy.linalg.eigvals)
    square = np.eye(2, dtype="float32")
    assert eigenvalues(square).tolist() == [1, 1]
    others = [eigenvalues.program("evaluate", square)]
    with pytest.raises(NotImplementedError, match="tpu"):
        preflight.report(MACHINE, model, [batch], others, tmp_path, shrink="LENGTH")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("spare_bytes", "fits"), [(1, None), (-1, False)])
def test_without_the_compiler_only_the_state_is_judged(
    tmp_path, monkeypatch, capsys, no_compiler, spare_bytes, fits
):
    # Embeddings and their norm, attention, two norms, the feed-forward network, and the head.
    count = (8 + 12 + 2 + 2) * 8 + 4 * 72 + 2 * 16 + (144 + 136) + (72 + 18)
    state = 4 * count + 4 * (2 * count + 2)  # Adam has two moments, a step and a rate.
    needed = 16 * count / 0.9  # With the gradients, and a tenth of the chip for a batch.
    monkeypatch.setattr(tpu_compiler, "GIB_A_CHIP", (needed + spare_bytes) / 2**30)
    model, batch, others = as_on_a_tpu("classifier")
    found = preflight.report(MACHINE, model, [batch], others, tmp_path, shrink="LENGTH")

    assert found == json.loads((tmp_path / "preflight.json").read_text())
    assert (found["weights_bytes"], found["state_bytes_per_device"]) == (4 * count, state)
    assert found["fits"] is fits and found["peak_gib"] is None
    rows = [(row["step"], row["memory_gib"], row["fits"]) for row in found["shapes"]]
    assert rows == [("train", None, None), ("evaluate", None, None)]
    printed = capsys.readouterr().out
    assert all(part in printed for part in (f"{state:,} bytes", "unchecked", "needs libtpu==0.0."))
    assert ("does NOT fit" in printed) == (fits is False) and "It fits" not in printed
    assert all((name in printed) == (fits is False) for name in ("SHARD_WEIGHTS", "LORA_RANK"))


@pytest.mark.parametrize(("gib", "fits"), [(15, True), (40, False)])
def test_the_verdict_and_advice_follow_a_mock_compilers_figures(tmp_path, monkeypatch, gib, fits):
    results = [{"bytes": size * 2**30, "flops": 1e9, "compile_seconds": 1} for size in (gib, 2)]
    monkeypatch.setattr(tpu_compiler, "is_installed", lambda: True)
    monkeypatch.setattr(tpu_compiler, "measure", lambda programs, chips: iter(results))
    model, batch, others = as_on_a_tpu("classifier")
    found = preflight.report(MACHINE, model, [batch], others, tmp_path, shrink="LENGTH")
    assert (found["fits"], found["peak_gib"]) == (fits, gib)
    assert [row["fits"] for row in found["shapes"]] == [fits, True]
    # A half of 40 GiB is too much for a chip, and a quarter is not.
    wanted = ["REMATERIALISE=True", "ACCUMULATION_STEPS=4", "BATCH_SIZE by 4, or lower LENGTH"]
    for part, line in zip([] if fits else wanted, found["advice"], strict=True):
        assert part in line


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("name", tiny_models.ALL)
def test_every_step_compiles_for_a_v5e_8(tmp_path, name):
    model, batch, others = as_on_a_tpu(name)
    found = preflight.report(MACHINE, model, [batch], others, tmp_path, shrink="LENGTH")
    assert found == json.loads((tmp_path / "preflight.json").read_text())
    assert found["fits"] and 0 <= found["peak_gib"] < 0.1 and not found["advice"]
    train, evaluate, *rest = found["shapes"]
    assert [row["step"] for row in rest] == ["generate"] * (3 if name == "text_to_text" else 0)
    assert train["flops"] > 2 * evaluate["flops"] > 0
    assert all(row["compile_seconds"] > 0 for row in found["shapes"])


@pytest.mark.tpu_compiler
def test_memory_and_flops_are_those_of_a_hand_calculation(tmp_path, monkeypatch, capsys):
    def product(rows):
        state, batch = (
            [jax.ShapeDtypeStruct((4096, 4096), "bfloat16")],
            jax.ShapeDtypeStruct((rows, 4096), "bfloat16"),
        )
        return compiled.Program(
            "train", lambda state, x: [state[0] + x.T @ (x @ state[0])], state, batch
        )

    model, _ = tiny_models.compiled_model("classifier")
    monkeypatch.setattr(preflight, "training_step", lambda model, rows: product(rows))
    found = preflight.report(MACHINE, model, [2**20, 2**24], [], tmp_path, shrink="LENGTH")
    small, large = found["shapes"]
    # Each chip has an eighth of the rows: 1 GiB of input, and at most 1 GiB for its product.
    assert small["flops"] == pytest.approx(2 * 2 * 2**17 * 4096**2, rel=0.01)
    assert small["fits"] and 1 < small["memory_gib"] < 2.2
    assert not (large["fits"] or found["fits"]) and found["peak_gib"] >= 16
    printed = capsys.readouterr().out
    assert all(
        name in printed for name in ("REMATERIALISE", "ACCUMULATION_STEPS=", "BATCH_SIZE", "LENGTH")
    )
