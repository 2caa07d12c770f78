# 02_wav2vec2_ctc on Kaggle's v5e-8, with the state divided among its chips. Add TRAIN_DATA.
MODEL: facebook/wav2vec2-xls-r-1b
ACCELERATOR: tpu
SHARD_WEIGHTS: true
REMATERIALISE: true
BATCH_SIZE: 64
MAX_DEVICE_ROWS: 8
LEARNING_RATE: 5e-5
STEPS: 10000
EVALUATE_EVERY: 1000  # Each validation is followed by a checkpoint: on Kaggle, a compact one.
SPEC_AUGMENT: true
