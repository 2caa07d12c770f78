"""The stored outputs show what the prose beside them says."""

import re

import nbformat
import pytest

from common.cli import catalogue


def printed(notebook, cell_id):
    cells = nbformat.read(catalogue.Notebook(notebook).path, 4).cells
    (cell,) = (cell for cell in cells if cell.id == cell_id)
    return "".join(each.get("text") or each.data["text/plain"] for each in cell.outputs)


def last_number(text):
    return float(re.findall(r"\d+\.\d+", text)[-1])


def test_the_losses_by_hand_are_those_of_common():
    by_hand, ours = (printed("02", name) for name in ("ctc-by-hand", "ctc-by-common"))
    assert by_hand.count(" x ") == 2 * 5 and last_number(by_hand) == last_number(ours)
    by_hand, ours = printed("07", "nll-by-hand").splitlines()[-2:]
    assert last_number(by_hand) == last_number(ours) == 25.916
    by_hand, ours = printed("04", "f1-by-hand").splitlines()
    assert last_number(by_hand) == pytest.approx(last_number(ours))


def test_the_quoted_misspelling_is_the_models_own_and_the_search_mends_it():
    compared = printed("03", "cell-17")
    assert "THE FAIRY BROUGHT THE KNOCKETER UP THE MALLEY" in compared
    assert re.search("THE FERRY BROUGHT .* UP THE VALLEY", compared)


def test_only_the_extended_tokenizer_returns_the_code():
    own, extended = printed("04", "cell-09").split("Extended:")
    assert "if a<b:\n\td={1:2}" in extended and "<unk>" in own and own.endswith("if ab: d=1:2\n\n")


def test_t5_answers_none_of_the_harder_questions():
    rows = printed("04", "harder-questions").splitlines()[1:]
    assert [row.split("?")[1].strip() for row in rows] == ["the museum", "nine", "Fridays", "", ""]


@pytest.mark.parametrize(("notebook", "cell"), [("04", "cell-31"), ("05", "mistaken-texts")])
def test_the_tables_of_mistakes_have_rows(notebook, cell):
    assert "prediction" in (table := printed(notebook, cell)) and "Empty" not in table


def test_the_path_by_hand_is_the_best_row_and_both_flaws_are_rejected():
    assert printed("09", "path-by-hand") == printed("09", "path-by-search") == "_ a _ _ b  0.0470\n"
    assert "Nobody says" in printed("09", "rejected") and "omits" in printed("09", "rejected")
