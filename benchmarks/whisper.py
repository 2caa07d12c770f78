"""Measure notebook 10 on real speech with whisper-tiny, and notebook 03 on long audio.

    python -m benchmarks.whisper [STEP ...]

Results go to `outputs/whisper/<step>`. The data is read from `$TPU_NOTEBOOKS_REAL_DATA`.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import soundfile

from benchmarks import support
from benchmarks.support import DATA
from common.cli import catalogue
from common.speech import audio, metrics

MODEL, RESULTS = "openai/whisper-tiny", support.OUTPUTS / "whisper"
CORPORA = {"fsdd": ("en_fsdd", "en", 20, 2), "bengali": ("bn_openslr53", "bn", 120, 2)}
execute = functools.partial(support.execute_afresh, RESULTS)


def parameters(corpus: str, **changes: Any) -> dict[str, Any]:
    """Return those of a short run on a corpus, whose records are made if there are none."""
    folder, language, steps, batch_size = CORPORA[corpus]
    if not ((records := RESULTS / f"{corpus}_records") / "manifest.json").is_file():
        train, valid = (str(DATA / folder / name) for name in ("train.csv", "validation.csv"))
        execute("01", records.name, TRAIN_TABLE=train, VALID_TABLE=valid, LANGUAGE=language)
    run = {"STEPS": steps, "EVALUATE_EVERY": steps, "BATCH_SIZE": batch_size, "LEARNING_RATE": 1e-4}
    return {"TRAIN_DATA": str(records), "LANGUAGE": language, **run, **changes}


def ours(corpus: str, **changes: Any) -> dict[str, float]:
    """Return the scores of notebook 10's last step, and that model's CER in notebook 03."""
    name = "_".join([corpus, *(f"{name}={value}" for name, value in changes.items())])
    folder = execute("10", name, **parameters(corpus, **changes))
    table = str(DATA / CORPORA[corpus][0] / "validation.csv")
    retried = _scores(execute("03", f"{name}_03", MODEL=str(folder / "model"), TABLE=table))
    rates = _rates(pd.read_csv(folder / "predictions.csv", na_filter=False))
    return rates | {"cer_in_03": retried["cer"]}


def in_transformers(corpus: str) -> dict[str, float]:
    """Train on the same rows with transformers and PyTorch, and score its `generate`.

    It takes from our side the rows, the tokenizer, the first weights, the schedule and the scoring.
    """
    from common import runtime

    runtime.setup(accelerator="cpu")
    import torch
    import transformers

    from common import batching, training
    from common.speech import evaluation, reader, transcripts, whisper

    given = catalogue.Notebook("10").defaults | parameters(corpus)
    train, valid = reader.from_parameters(given["TRAIN_DATA"], given)
    checkpoint, language = whisper.open_checkpoint(MODEL), given["LANGUAGE"]
    tokenizer = whisper.choose_tokenizer(checkpoint, language, train["text"])
    (start := RESULTS / f"{corpus}_start").mkdir(exist_ok=True)
    whisper.export(whisper.build_model(checkpoint, tokenizer), checkpoint, tokenizer, start)
    model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(start)
    processor = transformers.WhisperProcessor.from_pretrained(start)

    def features(waveforms: Any) -> Any:
        return processor(list(waveforms), sampling_rate=16_000, return_tensors="pt").input_features

    encoder, table = model.model.encoder, model.get_input_embeddings().weight
    for frozen in (encoder.conv1, encoder.conv2, encoder.embed_positions):
        frozen.requires_grad_(False)
    # As on our side, new tokens take a faster step beside that of the whole table.
    new, rate, steps = list(tokenizer.new_tokens), given["LEARNING_RATE"], given["STEPS"]
    update = torch.zeros_like(table[new], requires_grad=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w], "weight_decay": given["WEIGHT_DECAY"] * (w.ndim > 1)} for w in trained
    ]
    groups.append({"params": [update], "lr": rate * given["NEW_HEAD_FACTOR"]})
    optimizer = torch.optim.AdamW(groups, rate, eps=1e-7, fused=True)
    rates = training.warmup_cosine(1.0, steps, round(given["WARMUP_FRACTION"] * steps))
    factors = [float(rates(step)) for step in range(steps + 1)]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)

    usable = whisper.usable(whisper.screen(train, tokenizer), will_train=True)
    packing = whisper.Packing(usable, tokenizer, given["JOIN_CLIPS"])
    batches = batching.arrays(packing.for_training(given["BATCH_SIZE"], seed=given["SEED"]))
    model.train()
    for _, (inputs, targets, weights) in zip(range(steps), batches, strict=False):
        prompt = np.tile(tokenizer.prompt[:-1], (len(targets), 1))
        read = torch.tensor(np.c_[prompt, inputs["opening"], targets[:, :-1]])
        labels = torch.tensor(np.c_[prompt * 0 - 100, np.where(weights > 0, targets, -100)])
        model(features(inputs["audio"]), decoder_input_ids=read, labels=labels).loss.backward()
        update.grad = table.grad[new]
        torch.nn.utils.clip_grad_norm_([*trained, update], given["CLIP_NORM"])
        optimizer.step()
        with torch.no_grad():
            table[new] += update
            update.zero_()
        schedule.step()
        optimizer.zero_grad()

    texts = []
    for at in range(0, len(valid), 8):
        waveforms = [reader.waveform(clip) for _, clip in valid[at : at + 8].iterrows()]
        written = model.eval().generate(features(waveforms))
        texts += processor.batch_decode(written, skip_special_tokens=True)
    judge = evaluation.Judge(whisper.spelling_for_scores(valid["text"], language), valid)
    judged = judge(transcripts.normalise(texts, language).sentences)
    judged.predictions.to_csv(start / "predictions.csv", index=False)
    return _rates(judged.predictions)


def long_audio() -> dict[str, float]:
    """Return the WER of the LibriSpeech clips one by one, and joined with pauses of each length."""
    table = pd.read_csv(source := DATA / "en_librispeech/validation.csv")
    scores = {"clips": _scores(execute("03", "clips", MODEL=MODEL, TABLE=str(source)))["wer"]}
    sounds = [audio.load(source.parent / "clips" / path) for path in table["path"]]
    for seconds in (0.3, 1, 5):
        pause, path = np.zeros(round(seconds * 16_000), np.int16), RESULTS / f"pauses_{seconds}.wav"
        soundfile.write(path, np.concatenate([p for own in sounds for p in (own, pause)]), 16_000)
        joined = pd.DataFrame({"path": [path], "sentence": " ".join(table["sentence"])})
        joined.to_csv(listed := path.with_suffix(".csv"), index=False)
        scores[path.stem] = _scores(execute("03", path.stem, MODEL=MODEL, TABLE=str(listed)))["wer"]
    return scores


def _rates(predictions: pd.DataFrame) -> dict[str, float]:
    """Return the error rates, and as one runaway text can decide those, the CER without any."""
    said, written = predictions["reference"], predictions["prediction"]
    ends = written.str.len() <= 3 * said.str.len() + 20
    rates = metrics.score(said.tolist(), written.tolist())
    others = metrics.score(said[ends].tolist(), written[ends].tolist())["cer"]
    return {"wer": rates["wer"], "cer": rates["cer"], "runaways": int(sum(~ends)), "others": others}


def _scores(folder: Path) -> dict[str, float]:
    return json.loads((folder / "metrics.json").read_text())


STEPS: dict[str, Callable[[], dict[str, float]]] = {
    **{corpus: functools.partial(ours, corpus) for corpus in CORPORA},
    **{f"{corpus}_transformers": functools.partial(in_transformers, corpus) for corpus in CORPORA},
    **{f"{corpus}_unjoined": functools.partial(ours, corpus, JOIN_CLIPS=0) for corpus in CORPORA},
    "bengali_bytes": functools.partial(ours, "bengali", TOKENIZER="checkpoint"),
    "long_audio": long_audio,
}

if __name__ == "__main__":
    for step in support.chosen(__doc__, list(STEPS)):
        print(f"== {step}: {STEPS[step]()}", flush=True)
