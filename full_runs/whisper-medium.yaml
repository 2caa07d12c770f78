# 10_whisper on Kaggle's v5e-8, with the weights divided among its chips. Add TRAIN_DATA.
MODEL: openai/whisper-medium
ACCELERATOR: tpu
SHARD_WEIGHTS: true
REMATERIALISE: true
BATCH_SIZE: 32
MAX_DEVICE_ROWS: 4
STEPS: 5000
EVALUATE_EVERY: 500
SPEC_AUGMENT: true
AUGMENT_SPEED: 0.1
