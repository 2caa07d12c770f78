import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

from common import runtime, self_test
from common.errors import InputError
from common.models import keras_internals
from common.self_test import arithmetic, families
from common.training import model_history
from tests import support

MACHINE = dataclasses.replace(runtime.active, num_devices=1)
FULL_RUNS = support.ROOT / "full_runs"
ONE = "roberta-base"


@pytest.mark.parametrize("name", families.CASES)
def test_a_case_trains_as_its_full_run_does(name):
    case, values = families.CASES[name], yaml.safe_load((FULL_RUNS / f"{name}.yaml").read_text())
    usual = {"ACCUMULATION_STEPS": 1, "REMATERIALISE": False, "LORA_RANK": 0, "MAX_DEVICE_ROWS": 0}
    stated = [values.get(parameter, value) for parameter, value in usual.items()]
    assert [case.passes, case.rematerialise, case.lora_rank, case.device_rows] == stated


@pytest.mark.parametrize(
    ("name", "millions"),  # As published, with our heads.
    [
        ("xls-r-300m", 315),
        ("whisper-turbo-lora", 809),
        ("t5-base", 223),
        ("roberta-base", 125),
        ("qwen-1.5b-lora", 1544),
        ("resnet-50", 24),
    ],
)
def test_a_case_has_the_published_size(name, millions):
    with keras_internals.unallocated():
        model = dataclasses.replace(families.CASES[name], lora_rank=0).build()
    assert model.count_params() / 1e6 == pytest.approx(millions, abs=1)


def test_flops_are_those_of_a_hand_count_and_of_xla():
    def flops(function, *shapes):
        return arithmetic.count(jax.make_jaxpr(function)(*map(jnp.ones, shapes)))

    def looped(rows, kernel):
        return jax.lax.scan(lambda own, _: (jax.jit(jnp.dot)(own, kernel), 0), rows, length=7)

    def convolved(images, kernel):
        return jax.lax.conv(images, kernel, (2, 2), "VALID").sum()

    assert flops(looped, (2, 3), (3, 3)) == 7 * 2 * 2 * 3 * 3
    shapes, forward = [(2, 3, 64, 64), (5, 3, 2, 2)], 2 * (2 * 5 * 32 * 32) * (3 * 2 * 2)
    assert flops(convolved, *shapes) == forward
    both = jax.grad(convolved, (0, 1))
    assert flops(both, *shapes) == 3 * forward
    by_xla = jax.jit(both).lower(*map(jnp.ones, shapes)).cost_analysis()["flops"]
    assert by_xla == pytest.approx(2 * forward, rel=0.05)  # It leaves out the unused result.


def test_a_known_chip_has_its_published_peak():
    chips = dataclasses.replace(MACHINE, device_kind="TPU v5 lite", precision="bfloat16")
    assert arithmetic.peak(dataclasses.replace(chips, num_devices=8)) == (8 * 197e12, "published")


def test_an_accelerator_gets_both_sizes_and_each_kind_of_fault_shows(tmp_path, monkeypatch, capsys):
    """The accelerator's form drops out more, a resumed run forgets Adam, and T5 is broken."""
    larger = dataclasses.replace(families.CASES[ONE].small(), row=(24, 1))
    monkeypatch.setitem(families.CASES, ONE, larger)
    monkeypatch.setitem(families.CASES, "t5-base", dataclasses.replace(larger, options={"x": 1}))
    monkeypatch.setattr(arithmetic, "peak", lambda machine: arithmetic.Peak(1e6, "made up"))
    build = families.Case.model

    def faulty(case, *, for_cpu=False, **options):
        model = build(case, for_cpu=for_cpu, **options)
        model.blocks[0].hidden_dropout = 0.1 if for_cpu else 0.3
        return model

    monkeypatch.setattr(families.Case, "model", faulty)
    restore = model_history.model_state.restore
    monkeypatch.setattr(
        model_history.model_state,
        "restore",
        lambda named, arrays: restore(
            named, {n: a * ("momentum" not in n) for n, a in arrays.items()}
        ),
    )
    self_test.run(dataclasses.replace(MACHINE, accelerator="gpu"), tmp_path, ["t5-base", ONE])
    report, printed = json.loads((tmp_path / "self_test.json").read_text()), capsys.readouterr().out
    found = report["families"][ONE]
    assert (report["size"], report["passed"], found["row"]) == ("full", False, [24, 1])
    assert not found["losses_agree"] and not found["resumes"] and found["resume_gap"] > 0.2
    assert found["peak_share"] == pytest.approx(found["flops"] / found["step_seconds"] / 1e6)
    assert printed.count("NO,") == 2 and "t5-base: TypeError" in printed
    assert f"FAILED for t5-base, {ONE}" in printed


def test_tensorflow_and_an_unknown_name_are_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="Set BACKEND='jax'"):
        self_test.run(dataclasses.replace(MACHINE, backend="tensorflow"), tmp_path)
    with pytest.raises(InputError, match=r"no 'bert'\. Choose from xls-r-300m"):
        self_test.run(MACHINE, tmp_path, ["bert"])
    assert not list(tmp_path.iterdir())


def test_a_batch_weighs_one():
    for case in families.CASES.values():
        weights = case.small().full_batch(devices=2)[2]
        assert len(weights) == case.small().batch_size(2) and np.isclose(weights.sum(), 1)
