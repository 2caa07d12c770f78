"""One run at a time uses an output folder, and none reads its own outputs as data."""

import subprocess
import sys

import pytest

from common import checkpoints, outputs, paths
from common.errors import InputError

HOLD = (
    "import sys; from common import outputs; outputs.prepare(sys.argv[1], ['a']); print(); input()"
)


def holder(folder):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-u", "-c", HOLD, folder], text=True, **pipes)


def test_a_live_run_locks_its_folder_and_a_killed_one_does_not(tmp_path):
    with holder(tmp_path) as other:
        other.stdout.readline()
        (tmp_path / "a").write_text("its result")
        with pytest.raises(InputError, match=r"Another run is using.*OUTPUT_DIR"):
            outputs.prepare(tmp_path, ["a"])
        with pytest.raises(InputError, match="Another run is using"):
            checkpoints.check_places(tmp_path, "")
        assert (tmp_path / "a").exists()
        other.kill()
    assert outputs.prepare(tmp_path, ["a"]) == outputs.prepare(tmp_path, ["a"]) == tmp_path


def test_a_kernel_that_has_finished_is_in_nobodys_way(tmp_path):
    outputs.prepare(tmp_path, ["a"])
    assert "Another run is using" in holder(tmp_path).communicate("\n")[1]
    outputs.release()
    assert holder(tmp_path).communicate("\n") == ("\n", "")


@pytest.mark.parametrize("inside", ["", "outputs/run"])
@pytest.mark.parametrize("source", ["", "**/*.csv"])
def test_outputs_among_the_data_are_not_data(tmp_path, inside, source):
    for _ in range(2):  # The second time, the first's are in previous/.
        (history := outputs.prepare(tmp_path / inside, ["history.csv"]) / "history.csv").touch()
    for name in ("train.csv", "train.csv.gz"):
        (tmp_path / name).touch()
    assert paths.find_tables(tmp_path / source, [".csv"], "DATA") == [tmp_path / "train.csv"]
    assert paths.find_tables(history, [".csv"], "DATA") == [history]
