import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading
import zipfile

import nbformat
import pytest
import safetensors.numpy

from common import cli, hub, paths
from common.cli import catalogue, wheels
from common.errors import InputError
from common.hub import downloads, fold_runs
from tests import support


def call(capsys, *arguments):
    status = cli.main(list(map(str, arguments)))
    return status, "".join(capsys.readouterr())


def test_list_and_copy(tmp_path, capsys):
    assert all(name in call(capsys, "list")[1] for name in catalogue.notebooks())
    assert 'OUTPUT_DIR: str = "outputs/02_wav2vec2_ctc"  #' in call(capsys, "list", "02")[1]
    assert call(capsys, "copy", "all", tmp_path)[0] == 0 and len(list(tmp_path.iterdir())) == 11
    (edited := tmp_path / "00_tpu_setup.ipynb").write_text("mine")
    assert call(capsys, "copy", "00", tmp_path)[0] == 1 and edited.read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["02_wav2vec"], "Did you mean 02_wav2vec2_ctc"),
        (["02", "-p", "STEP", "1"], "Did you mean STEPS"),
        (["02", "-p", "STEPS", "1.5"], "STEPS must be a whole number"),
        (["02", "-p", "PRETRAINED", "maybe"], "True or False"),
        (["02", "-p", "BATCH_SIZE", "0"], "BATCH_SIZE=0 is too small"),
        (["02", "-f", "xls-r-300"], "Did you mean xls-r-300m"),
        (["05", "-f", "xls-r-300m"], "no parameter SPEC_AUGMENT"),
    ],
)
def test_mistakes_are_refused_before_a_kernel_starts(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    status, printed = call(capsys, "run", *arguments)
    assert status == 1 and message in printed and not list(tmp_path.iterdir())


def test_yaml_takes_each_parameters_own_type(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("LANGUAGE: no\nEXCLUDE: [007, 1e3]\nMAX_CER: 5e-5\nSEED: 010\n", "utf-16")
    found = catalogue.Notebook("01").checked(catalogue.read_values(str(path)))
    assert found == {"LANGUAGE": "no", "EXCLUDE": ["007", "1e3"], "MAX_CER": 5e-5, "SEED": 10}
    path.write_text("SEED: 1\nSEED: 2\n")
    with pytest.raises(InputError, match="sets SEED twice"):
        catalogue.read_values(str(path))


def test_each_full_run_suits_the_notebook_that_it_names():
    for name, path in catalogue.parameter_files().items():
        notebook = catalogue.Notebook(path.read_text().split()[1])
        values = notebook.checked(catalogue.read_values(name))
        assert values["ACCELERATOR"] == "tpu"
        assert values["BATCH_SIZE"] == 8 * values["MAX_DEVICE_ROWS"]


def test_the_wheel_works_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, support.ROOT], check=True)
    (built,) = tmp_path.glob("*.whl")
    (tmp_path / "own").mkdir()
    with (
        zipfile.ZipFile(built) as first,
        zipfile.ZipFile(wheels.write_own(tmp_path / "own")) as second,
    ):
        assert set(first.namelist()) == set(second.namelist())
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "site", second.filename], check=True
    )

    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}
    found = subprocess.check_output(
        [sys.executable, "-c", "from common import paths; print(paths.samples())"], **options
    )
    assert found.decode().strip() == str(tmp_path / "site/common/data_samples")
    command = [
        tmp_path / "site/bin/tpu-notebooks",
        "run",
        "06",
        "-p",
        "STRIDE",
        "60",
        "-p",
        "WORKERS",
        "1",
    ]
    subprocess.run(command, check=True, **options)
    written = {path.name for path in (tmp_path / "outputs/06_lyft_records").iterdir()}
    assert {"executed.ipynb", "manifest.json"} <= written


@pytest.fixture
def bundle(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wheels, "download_lacking", lambda folder, python: None)
    return lambda *arguments: call(
        capsys, "kaggle", *arguments, "--user", "someone", "--output", tmp_path / "out"
    )


def test_a_bundle_for_a_tpu(tmp_path, bundle):
    (model := tmp_path / "my/model").mkdir(parents=True)
    (model / "config.json").write_text("{}")
    values = ["-f", "xls-r-300m", "-p", "MODEL", model, "-p", "TRAIN_DATA", "records/a b"]
    values += ["-p", "RESUME_FROM", "/kaggle/input/notebooks/someone/first-run"]
    assert bundle("02", *values, "--dataset", "owner/records")[0] == 0
    out = tmp_path / "out"
    assert json.loads((out / "kernel/kernel-metadata.json").read_text()) == {
        **{"id": "someone/tpu-notebooks-02-wav2vec2-ctc", "title": "tpu notebooks 02 wav2vec2 ctc"},
        **{"code_file": "02_wav2vec2_ctc.ipynb", "language": "python", "kernel_type": "notebook"},
        **{"is_private": True, "enable_internet": False, "enable_gpu": False, "enable_tpu": True},
        "machine_shape": "TpuV5E8",
        "dataset_sources": [
            "owner/records",
            "someone/model-my-model",
            "someone/tpu-notebooks-wheels",
        ],
        **{"competition_sources": [], "model_sources": [], "kernel_sources": ["someone/first-run"]},
    }
    assert (
        json.loads((out / "model/dataset-metadata.json").read_text())["id"]
        == "someone/model-my-model"
    )
    assert (out / "model/config.json").exists() and list(out.glob("dataset/wheels/tpu_*.whl"))
    exec(nbformat.read(out / "kernel/02_wav2vec2_ctc.ipynb", 4).cells[1].source, found := {})
    written = [found[name] for name in ("MODEL", "TRAIN_DATA", "LEARNING_RATE", "SPEC_AUGMENT")]
    assert written == ["someone/model-my-model", ["records/a b"], 5e-5, True]
    assert "exists" in bundle("00")[1]


def test_a_hub_model_that_no_notebook_takes_does_not_travel(tmp_path, bundle, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    asked = []
    monkeypatch.setattr(
        downloads, "download", lambda name, files, _: asked.extend(files) or tmp_path
    )
    assert "describes a gpt2" in bundle("05", "-p", "MODEL", "owner/model")[1]
    assert "*.json" in asked and "model.safetensors" not in asked


@pytest.mark.parametrize(("given", "others"), [([], []), (["--python", "3.11"], ["3.11"])])
def test_a_bundle_has_both_pythons_and_few_files_at_a_datasets_top(
    tmp_path, bundle, monkeypatch, given, others
):
    pythons = []
    monkeypatch.setattr(wheels, "download_lacking", lambda folder, python: pythons.append(python))
    (model := tmp_path / "mms").mkdir()
    for name in ("config.json", "model.safetensors", *(f"adapter.{n}.bin" for n in range(48))):
        (model / name).write_text("{}")
    printed = bundle("03", "-p", "MODEL", model, "--accelerator", "gpu", *given)[1]
    assert pythons == [*others, "3.12", "3.13"]
    for name in ("dataset", "model"):
        assert len(list((tmp_path / "out" / name).iterdir())) == 2
        assert f"out/{name} --dir-mode zip\n" in printed
    assert len(list(hub.locate(str(tmp_path / "out/model")).iterdir())) == 50


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Return a function that edits a copy of notebook 05, which has the shipped one's name."""
    monkeypatch.chdir(tmp_path)

    def edit(parameters, *cells):
        first = nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})
        content = catalogue.Notebook("05").with_values({})
        content.cells = [first, *map(nbformat.v4.new_code_cell, cells)]
        nbformat.write(content, "05_roberta_classifier.ipynb")
        return "05_roberta_classifier.ipynb"

    return edit


def test_an_edited_copy_is_listed_run_and_bundled(tmp_path, capsys, bundle, edited):
    cell = '%env A=1\nOUTPUT_DIR: str = "é"; TIMES = 2  # Mine.\nWORDS: list[str] = [\n  "a",\n]'
    name = edited(cell, "print(TIMES * WORDS)")
    assert "# Mine." in call(capsys, "list", name)[1] and "Mine" not in call(capsys, "list", "5")[1]
    assert "['a', 'a', 'a']" in call(capsys, "run", name, "-p", "TIMES", "3")[1]
    assert bundle(f"./{name}", "-p", "TIMES", "4", "-p", "WORDS", "b")[0] == 0
    written = nbformat.read(tmp_path / "out/kernel" / name, 4).cells[0].source
    assert written.endswith("\"é\"; TIMES = 4  # Mine.\nWORDS: list[str] = ['b']")
    assert "There is no notebook" in call(capsys, "run", f"absent/{name}")[1]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"TRAIN_DATA = [{__file__!r}]"], "is on this machine"),
        (["MODEL = print('ran')"], "computes its MODEL"),
        (["SEED = 0", "url = 'https://me:s3cret@example.invalid'"], "Cell 2 of 05_"),
        (["SEED = = 0"], "is not a notebook that can run"),
    ],
)
def test_an_edited_copy_is_checked_as_given_values_are(tmp_path, bundle, edited, cells, message):
    status, printed = bundle(edited(*cells))
    assert status == 1 and message in printed and not (tmp_path / "out").exists()
    assert "ran\n" not in printed and "s3cret" not in printed


def test_each_model_of_a_list_travels_and_a_run_takes_all_its_folds(tmp_path, bundle):
    for name in ("single", "run/folds/1/model", "run/folds/2/model"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text("{}")
        safetensors.numpy.save_file({}, tmp_path / name / "model.safetensors")
    listed = {"format_version": 1, "folds": 2, "finished": [1, 2], "identity": {}}
    (tmp_path / "run/folds/folds.json").write_text(json.dumps(listed))
    models = json.dumps([str(tmp_path / "single"), str(tmp_path / "run")])
    status, printed = bundle("05", "-p", "MODEL", models)
    assert status == 0 and "out/model\n" in printed and "out/model-2 --dir-mode zip\n" in printed
    assert len(fold_runs.members(str(tmp_path / "out/model-2"))) == 2
    cell = nbformat.read(tmp_path / "out/kernel/05_roberta_classifier.ipynb", 4).cells[1]
    exec(cell.source, found := {})
    assert [name[:15] for name in found["MODEL"]] == ["someone/model-t", "someone/model-2"]


@pytest.mark.parametrize(("given", "epochs"), [([], 2), (["-p", "STEPS", "50"], 0)])
def test_steps_take_the_place_of_a_full_runs_epochs(tmp_path, bundle, given, epochs):
    bundle("07", "-f", "resnet-50", "-p", "MODEL", "tiny", *given)
    exec(nbformat.read(tmp_path / "out/kernel/07_lyft_resnet.ipynb", 4).cells[1].source, got := {})
    assert got["EPOCHS"] == epochs


def test_local_records_get_a_command_that_uploads_their_folders(tmp_path, bundle, monkeypatch):
    (tmp_path / "records/train").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    values = ["-f", "xls-r-300m", "-p", "MODEL", "tiny", "-p", "BATCH_SIZE", "256"]
    printed = bundle("02", *values, "-p", "TRAIN_DATA", "records", "--dataset", "someone/records")[
        1
    ]
    assert "kaggle datasets create -p records --dir-mode zip\n" in printed
    metadata = json.loads((tmp_path / "records/dataset-metadata.json").read_text())
    assert metadata["id"] == "someone/records"
    exec(nbformat.read(tmp_path / "out/kernel/02_wav2vec2_ctc.ipynb", 4).cells[1].source, got := {})
    assert (got["BATCH_SIZE"], got["MAX_DEVICE_ROWS"]) == (256, 0)


@pytest.mark.parametrize(
    ("data", "message"), [(__file__, "is on this machine"), ("gs://bucket/a", "Add --internet")]
)
def test_data_that_kaggle_could_not_reach_is_refused(tmp_path, bundle, data, message):
    status, printed = bundle("05", "-p", "MODEL", "tiny", "-p", "TRAIN_DATA", data)
    assert status == 1 and message in printed and not (tmp_path / "out").exists()


def test_an_optional_parameter_takes_none_or_a_value(tmp_path, bundle):
    values = ["-p", "MODEL", "tiny", "-p", "MAX_INPUT_TOKENS", "None", "-p", "PREFIX", ""]
    assert bundle("04", "-f", "t5-base", *values, "-p", "MAX_TARGET_TOKENS", "54")[0] == 0
    (path,) = tmp_path.glob("out/kernel/*.ipynb")
    exec(nbformat.read(path, 4).cells[1].source, got := {})
    names = "TASK", "PREFIX", "MAX_INPUT_TOKENS", "MAX_TARGET_TOKENS"
    assert [got[name] for name in names] == [None, "", None, 54]


def test_no_credential_travels_in_a_bundle(tmp_path, bundle, monkeypatch):
    url = "git+https://me:s3cret@example.invalid/repo.git"
    status, printed = bundle("05", "-p", "MODEL", "tiny", "-p", "TRAIN_DATA", url, "--internet")
    assert status == 1 and "TRAIN_DATA=['git+https://***@" in printed and "Secrets" in printed

    (clone := tmp_path / "clone").mkdir()  # Its notebook has the token typed in.
    typed = catalogue.Notebook("00").with_values({"INSTALL_FROM": url})
    nbformat.write(typed, clone / "00_tpu_setup.ipynb")
    (clone / "mine.yaml").write_text(f"INSTALL_FROM: {url}")
    monkeypatch.setattr(paths, "shipped", lambda name: clone)
    status, printed = bundle("00")
    assert status == 0 and "s3cret" not in printed
    exec(nbformat.read(tmp_path / "out/kernel/00_tpu_setup.ipynb", 4).cells[1].source, got := {})
    assert got["INSTALL_FROM"] == ""
    with zipfile.ZipFile(*tmp_path.glob("out/dataset/wheels/*.whl")) as wheel:
        copies = [wheel.read(name) for name in wheel.namelist() if "common/notebooks/" in name]
    assert len(copies) == 2 and all(b"://***@" in c and b"s3cret" not in c for c in copies)


def test_a_run_that_fails_stores_and_prints_no_credential(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved, replacing = [], cli.commands.outputs.replacing

    @contextlib.contextmanager
    def recording(path):  # A kill would leave any one of these.
        with replacing(path) as partial:
            yield partial
            saved.append(partial.read_text())

    monkeypatch.setattr(cli.commands.outputs, "replacing", recording)
    values = ["-p", "INSTALL_FROM", "https://s3cret@example.invalid/a.zip"]
    values += ["-p", "MODEL", "https://example.invalid/model?token=s3cret"]
    status, printed = call(capsys, "run", "08", *values)
    assert status == 1 and printed.count("model?token=***") == 2 and "s3cret" not in printed
    executed = nbformat.read(tmp_path / "outputs/08_offline_kit/executed.ipynb", 4)
    assert executed.metadata.papermill.parameters.INSTALL_FROM.startswith("https://***@")
    assert len(saved) > 5 and "s3cret" not in "".join([*saved, nbformat.writes(executed)])


def test_the_set_up_cell_expands_a_variable_and_hides_it_when_pip_fails(tmp_path):
    asked = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    hide = "import importlib.util; importlib.util.find_spec = lambda name: None"
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.zip?token=${{TOKEN}}"
        cells = catalogue.Notebook("00").with_values({"INSTALL_FROM": url}).cells
        environment = {"KAGGLE_CACHE_MOUNT_FOLDER": str(tmp_path), "no_proxy": "127.0.0.1"}
        code = "\n".join([hide, cells[1].source, cells[3].source])
        done = support.python(code, TOKEN="s3cret", **environment)
        server.shutdown()
    assert asked == ["/a.zip?token=s3cret"]
    assert "could not install INSTALL_FROM" in done.stderr and "404" in done.stderr
    assert "s3cret" not in done.stdout + done.stderr


def test_the_package_runs_as_a_module():
    assert b"02_wav2vec2_ctc" in subprocess.check_output(
        [sys.executable, "-m", "common.cli", "list"]
    )
