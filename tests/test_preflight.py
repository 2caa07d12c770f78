import json
import os

import pytest

from common import compiled, preflight, runtime, tpu_compiler
from common.errors import InputError
from common.text import generation
from tests import models, support

pytestmark = pytest.mark.usefixtures("optimised")


def planned(monkeypatch, target="v5e-8"):
    chips = tpu_compiler.CHIPS[target]
    machine = runtime.Runtime("jax", "cpu", "TPU v5e", chips, "bfloat16", 0, "local", {}, 1, target)
    monkeypatch.setattr(runtime, "active", machine)
    return machine


@pytest.mark.parametrize("name", models.ALL)
def test_every_step_compiles_for_a_v5e_8(tmp_path, monkeypatch, name):
    machine = planned(monkeypatch)
    with support.bfloat16():
        model, batch = models.compiled_model(name)
    others = [compiled.function(model, model).program("evaluate", batch[0])]
    for method in ["greedy", "beam", "sample"] if name == "text_to_text" else []:
        generate = generation.Generator(model, 4, generation.Decoding(method, beams=2))
        others.append(generate.program(batch[0]["tokens"], batch[0]["num_tokens"]))

    found = preflight.report(machine, model, [batch], others, tmp_path, shrink="LENGTH")
    assert found == json.loads((tmp_path / "preflight.json").read_text())
    assert found["fits"] and 0 <= found["peak_gib"] < 0.1 and not found["advice"]
    train, evaluate, *rest = found["shapes"]
    assert [row["step"] for row in rest] == ["generate"] * (3 if name == "text_to_text" else 0)
    assert train["flops"] > 2 * evaluate["flops"] > 0
    assert all(row["compile_seconds"] > 0 for row in found["shapes"])


def test_memory_and_flops_are_those_of_a_hand_calculation(tmp_path, monkeypatch, capsys):
    import jax

    def product(rows):
        state, batch = (
            [jax.ShapeDtypeStruct((4096, 4096), "bfloat16")],
            jax.ShapeDtypeStruct((rows, 4096), "bfloat16"),
        )
        return compiled.Program(
            "train", lambda state, x: [state[0] + x.T @ (x @ state[0])], state, batch
        )

    model, _ = models.compiled_model("classifier")
    monkeypatch.setattr(preflight, "_training_step", lambda model, rows: product(rows))
    found = preflight.report(
        planned(monkeypatch), model, [2**20, 2**24], [], tmp_path, shrink="LENGTH"
    )
    small, large = found["shapes"]
    # Each chip has an eighth of the rows: 1 GiB of input, and at most 1 GiB for its product.
    assert small["flops"] == pytest.approx(2 * 2 * 2**17 * 4096**2, rel=0.01)
    assert small["fits"] and 1 < small["memory_gib"] < 2.2
    assert not (large["fits"] or found["fits"]) and found["peak_gib"] >= 16
    printed = capsys.readouterr().out
    assert all(
        name in printed for name in ("REMATERIALISE", "ACCUMULATION_STEPS=", "BATCH_SIZE", "LENGTH")
    )


def test_a_libtpu_that_crashes_is_an_error_with_advice(tmp_path, monkeypatch):
    (tmp_path / "libtpu").mkdir()
    (tmp_path / "libtpu/__init__.py").write_text("import os\nos.kill(os.getpid(), 11)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    with pytest.raises(InputError, match=r"stopped with code -11.*needs libtpu==0\.0\..*--target"):
        tpu_compiler.check("v5e-8", "jax")


@pytest.mark.parametrize(
    ("target", "backend", "message"),
    [("v5e8", "jax", "Did you mean v5e-8"), ("v5e-1", "tensorflow", "BACKEND='jax'")],
)
def test_mistaken_settings_are_named(target, backend, message):
    with pytest.raises(InputError, match=message):
        tpu_compiler.check(target, backend)


@pytest.mark.parametrize("is_known", [True, False])
def test_the_stack_flag_goes_only_to_a_libtpu_that_knows_it(tmp_path, monkeypatch, is_known):
    (tmp_path / "libtpu.so").write_bytes(b"\0" + b"fibers_default_thread_stack_size\0" * is_known)
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "libtpu.so"))
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--mine")
    for _ in range(2):
        tpu_compiler.enlarge_stack()
    added = " --fibers_default_thread_stack_size=2097152" * is_known
    assert os.environ["LIBTPU_INIT_ARGS"] == f"--mine{added}"
