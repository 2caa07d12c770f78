"""Make the synthetic speech samples: our sentences, spoken by espeak-ng.

Run `python data_samples/make_speech.py` with espeak-ng and librosa installed. The clips are
committed, so only someone changing them needs those.
"""

import io
import random
import subprocess
from pathlib import Path

import librosa
import numpy as np
import soundfile
from librosa.effects import trim

HERE = Path(__file__).parent
FOLDER = HERE / "speech"
SAMPLE_RATE = 32_000  # As in Common Voice's Bengali clips.
COLUMNS = ["client_id", "path", "sentence", "up_votes", "down_votes", "locale"]
TRAIN_VOICES = ["m1", "m2", "m3", "m7", "f1", "f2", "f4"]
DEV_VOICES = ["m4", "f3"]
NUM_DEV = 24

# A few words in many combinations, so that minutes of training are enough to learn them.
SUBJECTS = [("আমি", "আমরা"), ("তুমি", "তোমরা"), ("সে", "তারা")]
TIMES = ["আজ", "রোজ", "সকালে", "রাতে", "এখন"]
PREDICATES = [  # In the first, second and third person.
    ("ভাত খাই", "ভাত খাও", "ভাত খায়"),
    ("বই পড়ি", "বই পড়ো", "বই পড়ে"),
    ("গান শুনি", "গান শোনো", "গান শোনে"),
    ("মাঠে খেলি", "মাঠে খেলো", "মাঠে খেলে"),
    ("বাজারে যাই", "বাজারে যাও", "বাজারে যায়"),
    ("চিঠি লিখি", "চিঠি লেখো", "চিঠি লেখে"),
    ("মাছ ধরি", "মাছ ধরো", "মাছ ধরে"),
    ("নদী দেখি", "নদী দেখো", "নদী দেখে"),
    ("কাজ করি", "কাজ করো", "কাজ করে"),
    ("জল আনি", "জল আনো", "জল আনে"),
]
NUM_COMBINATIONS = 200

Row = list[str | int]


def all_sentences(generator: random.Random) -> list[str]:
    """Return the free-standing sentences, followed by distinct combinations."""
    combinations = [
        f"{subject} {time} {predicate[person]}।"
        for person, subjects in enumerate(SUBJECTS)
        for subject in subjects
        for time in TIMES
        for predicate in PREDICATES
    ]
    free = (HERE / "speech_sentences.txt").read_text(encoding="utf-8").splitlines()
    return free + generator.sample(combinations, NUM_COMBINATIONS)


def speak(sentence: str, voice: str, generator: random.Random) -> np.ndarray:
    """Return `sentence` as audio, at a random speed and pitch."""
    speed, pitch = generator.randint(150, 185), generator.randint(35, 65)
    voice = voice if "+" in voice else f"bn+{voice}"
    command = ["espeak-ng", "-v", voice, "-s", str(speed), "-p", str(pitch), "--stdout"]
    wav = subprocess.run([*command, sentence], check=True, capture_output=True).stdout
    audio, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    audio, _ = trim(audio, top_db=50)
    return 0.8 * librosa.resample(np.pad(audio, rate // 20), orig_sr=rate, target_sr=SAMPLE_RATE)


def save(name: str | Path, audio: np.ndarray) -> None:
    """Write one small MP3, among the Bengali clips unless `name` is a whole path."""
    path = FOLDER / "clips" / name
    soundfile.write(path, audio, SAMPLE_RATE, compression_level=0.99, bitrate_mode="CONSTANT")


def mistype(sentence: str) -> str:
    """Spell a vowel sign in two parts, as some keyboards do. It looks the same."""
    return sentence.replace("\u09cb", "\u09c7\u09be")


def bad_rows(generator: random.Random) -> list[Row]:
    """Write the clips that a real corpus would trip over, and return their rows."""
    (FOLDER / "clips" / "synthetic_bn_empty.mp3").write_bytes(b"")
    (FOLDER / "clips" / "synthetic_bn_broken.mp3").write_text("This download failed.\n")
    save("synthetic_bn_silent.mp3", np.zeros(SAMPLE_RATE, np.float32))
    save("synthetic_bn_untranscribed.mp3", speak("কেউ লেখেনি।", "m1", generator))
    save("synthetic_bn_cut.mp3", speak("এই কথাটা মাঝপথে কেটে গেছে।", "m1", generator)[:6400])
    save("synthetic_bn_quote.mp3", speak("চলো যাই, সে বলল।", "m1", generator))
    save("synthetic_bn_digits.mp3", speak("বাস 12 এসেছে।", "m1", generator))
    rows = [
        ("missing", "ফাইলটা কোথাও নেই।", 2),
        ("empty", "ফাইলটা একদম ফাঁকা।", 2),
        ("broken", "ফাইলটা নষ্ট হয়েছে।", 2),
        ("silent", "কিছু শোনা যায় না।", 2),
        ("untranscribed", "", 2),
        ("cut", "এই কথাটা মাঝপথে কেটে গেছে।", 2),
        ("quote", '"চলো যাই, সে বলল।', 2),
        ("digits", "বাস 12 এসেছে।", 0),
    ]
    return [["espeak-m1", f"synthetic_bn_{kind}.mp3", text, up, 0, "bn"] for kind, text, up in rows]


def main() -> None:
    """Write `clips/`, `train.tsv` and `dev.tsv`, which share no sentence and no voice."""
    (FOLDER / "clips").mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    sentences = all_sentences(generator)
    tables: dict[str, list[Row]] = {"train": [], "dev": []}
    for number, sentence in enumerate(sentences):
        split = "dev" if number >= len(sentences) - NUM_DEV else "train"
        voice = generator.choice(DEV_VOICES if split == "dev" else TRAIN_VOICES)
        name = f"synthetic_bn_{number:04d}.mp3"
        save(name, speak(sentence, voice, generator))
        doubtful = split == "train" and number % 16 == 15
        up, down = generator.choice([(0, 0), (1, 1), (0, 2)] if doubtful else [(2, 0), (3, 1)])
        text = mistype(sentence) if number % 5 == 0 else sentence
        tables[split].append([f"espeak-{voice}", name, text, up, down, "bn"])
    for row in bad_rows(generator):
        tables["train"].insert(generator.randrange(len(tables["train"])), row)
    for split, rows in tables.items():
        lines = ["\t".join(COLUMNS) + "\n", *("\t".join(map(str, row)) + "\n" for row in rows)]
        (FOLDER / f"{split}.tsv").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
