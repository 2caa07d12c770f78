"""Make the synthetic English clips and text that the inference notebook uses by default.

Run `python data_samples/make_english.py` with espeak-ng installed.
"""

import csv
import itertools
import random

import make_speech

FOLDER = make_speech.HERE / "english"
VOICES = ["en-us+m3", "en-us+f3", "en-gb+m1", "en-gb+f2"]
NUM_CLIPS, NUM_SENTENCES = 23, 400
PARTS = [
    ["The ferry", "A slow train", "Our night bus", "The mail boat", "Her green van"],
    ["carried", "brought", "will take", "has left"],
    ["fresh bread", "two pianos", "the doctor", "wet timber", "eight sheep", "some flour"],
    ["to the harbour", "up the valley", "past the mill", "by the bridge", "at the market"],
]


def main() -> None:
    """Write `clips/`, `test.csv`, and `sentences.txt`, which holds none of the clips' sentences."""
    (FOLDER / "clips").mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    every = [" ".join(parts) + "." for parts in itertools.product(*PARTS)]
    sentences = generator.sample(every, NUM_CLIPS + NUM_SENTENCES)
    rows = [("id", "sentence")]
    for number, sentence in enumerate(sentences[:NUM_CLIPS]):
        spoken = make_speech.speak(sentence, generator.choice(VOICES), generator)
        make_speech.save(FOLDER / "clips" / f"synthetic_en_{number:02d}.mp3", spoken)
        rows.append((f"synthetic_en_{number:02d}", sentence))
    (FOLDER / "clips" / "synthetic_en_broken.mp3").write_text("This download failed.\n")
    with (FOLDER / "test.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([*rows, ("synthetic_en_broken", "")])
    (FOLDER / "sentences.txt").write_text("\n".join(sentences[NUM_CLIPS:]) + "\n")


if __name__ == "__main__":
    main()
