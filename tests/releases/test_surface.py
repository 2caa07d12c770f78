"""A program written against the current release keeps working, but for the listed breaks."""

import copy
import json
import re

import pytest

from tests import support
from tests.releases import pin, surface

# Each way in which today differs from the current release. CHANGELOG.md has the upgrade steps.
BREAKS = [
    "/names/common.callbacks.Tracker is gone",
    "/names/common.checkpoints.Store is gone",
    "/names/common.monitoring.watchers is gone",
    "/names/common.runs.Run/members/arrange is gone",
    "/names/common.runs.Run/members/stop_rules is gone",
    "/names/common.motion.data.blank is gone",
    "/names/common.motion.evaluation.Predictor is gone",
    "/names/common.speech.batches.blanks is gone",
    "/names/common.speech.batches.usable: steps is gone",
    "/names/common.speech.batches.usable: will_train is new and has no default",
    "/names/common.speech.mapping.links is gone",
    "/names/common.speech.submission.score: the default of originals was None and is required",
    "/names/common.speech.submission.write: the default of planned was None and is required",
    "/names/common.speech.submission.write_errors: "
    "the default of confidences was None and is required",
    "/names/common.text.batches.blanks is gone",
    "/names/common.text.batches.for_training: unused is gone",
    "/names/common.text.encoding.for_roberta: labels is gone",
    "/names/common.text.encoding.for_roberta: targets is new and has no default",
    "/names/common.text.evaluation.ClassificationEvaluator/members/write is gone",
    "/names/common.text.evaluation.Labeller is gone",
    "/names/common.text.evaluation.Writer is gone",
    "/names/common.text.labels.choose is gone",
    "/names/common.text.plots.confusion is gone",
    "/names/common.text.tasks.apps_input is gone",
    "/names/common.text.tasks.squad_input is gone",
    *(
        f"/notebooks/{place} was {f'{kind} = {default!r}'!r} and is 'Optional[{kind}] = None'"
        for place, kind, default in [
            ("03_speech_inference/LM_WEIGHT", "float", 0.5),
            ("03_speech_inference/WORD_BONUS", "float", 1.5),
            ("04_t5_text_to_text/BEAMS", "int", 4),
            ("04_t5_text_to_text/DECODING", "str", "greedy"),
            ("04_t5_text_to_text/TEMPERATURE", "float", 1.0),
            ("04_t5_text_to_text/TOP_K", "int", 50),
            ("04_t5_text_to_text/TOP_P", "float", 0.95),
            ("04_t5_text_to_text/INPUT_COLUMN", "str", "input"),
            ("04_t5_text_to_text/MAX_INPUT_TOKENS", "int", 512),
            ("04_t5_text_to_text/MAX_TARGET_TOKENS", "int", 0),
            ("04_t5_text_to_text/PREFIX", "str", ""),
            ("04_t5_text_to_text/TASK", "str", "squad"),
            ("05_roberta_classifier/MAX_INPUT_TOKENS", "int", 256),
            ("05_roberta_classifier/PAIR_COLUMN", "str", ""),
            ("05_roberta_classifier/DROPOUT", "float", 0.1),
            ("02_wav2vec2_ctc/MAX_SECONDS", "float", 15.4),
            ("02_wav2vec2_ctc/STEPS", "int", 80),
            ("04_t5_text_to_text/STEPS", "int", 120),
            ("05_roberta_classifier/STEPS", "int", 60),
            ("07_lyft_resnet/STEPS", "int", 400),
            ("07_lyft_resnet/VALID_CHOP_FRAMES", "int", 0),
        ]
    ),
    "/notebooks/05_roberta_classifier/TEXT_COLUMN was \"str = 'text'\" "
    "and is 'Optional[object] = None'",
    "/notebooks/07_lyft_resnet/REDUCE_MODES was \"str = 'likeliest'\" and is \"str = 'mixture'\"",
]
_TEXT_MODELS = "T5", *(f"{each}Classifier" for each in ("Bert", "Deberta", "Electra", "Roberta"))
_MODELS = "motion.model.MotionModel", "speech.model.Wav2Vec2ForCTC"
# Differences that no program which follows the manual can meet.
UNSEEN = [
    # It still changes nothing.
    "/names/common.speech.batches.for_training: the default of augment was "
    "Augmentation(speed=0.0, gain_db=0.0, noise=0.0) and is "
    "Augmentation(speed=0.0, gain_db=0.0, noise=0.0, reverb=0.0, background=None)",
    # Wheels for 3.12 are always carried.
    "/commands/kaggle/--python/takes was '_StoreAction of None, by default 3.12' and is "
    "'_StoreAction of None, by default None'",
    # They were required all along, among `options`.
    "/names/common.runs.Run: *options is gone",
    *(
        f"/names/common.runs.Run: {name} is new and has no default"
        for name in ("evaluate", "export")
    ),
    # The manual showed no method of a model. These serve its `call`, or generation.
    *(
        f"/names/common.text.model.{name}Classifier/members/pool: {change}"
        for name in ("Bert", "Electra")
        for change in (
            *(f"{old} is gone" for old in ("first", "key")),
            *(f"{new} is new and has no default" for new in ("hidden", "real")),
        )
    ),
    *(
        f"/names/common.text.model.T5/members/decode_step: {change}"
        for change in ("bias is gone", "memory has moved", "cache has moved")
    ),
    # Hooks that only Keras called.
    "/names/common.callbacks.EarlyStopping/members/on_train_batch_end is gone",
    *(
        f"/names/common.runs.Run/members/on_{event} is gone"
        for event in (
            "epoch_end",
            "train_batch_begin",
            "train_batch_end",
            "train_begin",
            "train_end",
        )
    ),
    # The optimizer and the loss may still be given by position, and Keras has the last two.
    *(
        f"/names/common.{model}/members/{member} is gone"
        for model in (*_MODELS, *(f"text.model.{name}" for name in _TEXT_MODELS))
        for member in (
            "compile: *arguments",
            "jit_options",
            "make_train_function",
            "train_function",
        )
    ),
]


@pytest.fixture(scope="module")
def today():
    return surface.describe(support.ROOT)


def test_only_the_listed_breaks_have_happened(today):
    released = json.loads((pin.STORED / pin.CURRENT / "surface.json").read_text())
    assert all(released.values())
    assert sorted(surface.breaks(released, today)) == sorted(BREAKS + UNSEEN)


def names_in(message):
    """Return what a break is of: a name or a notebook's parameter, and any argument."""
    place, argument = re.match(r"/([^ :]+)(?:: (?:the default of )?\*?(\w+))?", message).groups()
    part, *path = place.split("/")
    name = ".".join(path).replace(".members.", ".") if part == "names" else (path or [part])[-1]
    return [name.removeprefix("common."), *([argument] if argument else [])]


@pytest.mark.parametrize("message", BREAKS)
def test_a_row_of_the_changelog_names_each_break(message):
    lines = (support.ROOT / "CHANGELOG.md").read_text().splitlines()
    first_cells = [line.split("|")[1] for line in lines if line.startswith("|")]
    rows = [set(re.findall(r"`([\w.-]+)", cell)) for cell in first_cells]
    assert any(row.issuperset(names_in(message)) for row in rows), names_in(message)


@pytest.mark.parametrize(
    ("message", "names"),
    [
        ("/names/common.a.B/members/c: d has moved", ["a.B.c", "d"]),
        ("/names/common.a.f: the default of b was 1 and is 2", ["a.f", "b"]),
        ("/notebooks/02_wav2vec2_ctc/STEPS was 'int = 80' and is 'int = 8'", ["STEPS"]),
    ],
)
def test_the_names_in_a_break(message, names):
    assert names_in(message) == names


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a=0, b=1, d=3, c=2, *, e=4: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, d=3, b=1, *, c=2: 0, "b has moved"),
        (lambda a, *, b=1, c=2: 0, "b is now KEYWORD_ONLY"),
        (lambda a, b, *, c=2: 0, "the default of b was 1 and is required"),
        (lambda a, b=1, *, c=3: 0, "the default of c was 2 and is 3"),
        (lambda a, b=1, *, c=2, d: 0, "d is new and has no default"),
    ],
)
def test_a_signature_may_only_grow(changed, message):
    old, new = ({"signature": surface.signature(f)} for f in (lambda a, b=1, *, c=2: 0, changed))
    assert list(surface.breaks(old, new, "f")) == ([f"f: {message}"] if message else [])


@pytest.mark.parametrize(
    "place",
    [
        ["names", "common.runtime.setup"],
        ["names", "common.runtime.Runtime", "members", "batch_size"],
        ["names", "common.speech.submission.OUTPUTS", "value", 0],
        ["notebooks", "02_wav2vec2_ctc", "STEPS"],
        ["commands", "kaggle", "--accelerator", "choices", 0],
        ["variables", "XLS-R", 0],
    ],
)
def test_a_loss_is_noticed_in_each_part(today, place):
    holder = changed = copy.deepcopy(today)
    for key in place[:-1]:
        holder = holder[key]
    del holder[place[-1]]
    (found,) = surface.breaks(today, changed)
    assert place[1] in found and not list(surface.breaks(changed, today))
