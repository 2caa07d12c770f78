# 04_t5_text_to_text on Kaggle's v5e-8, with the state divided among its chips. Add TRAIN_DATA.
MODEL: google-t5/t5-large
ACCELERATOR: tpu
SHARD_WEIGHTS: true
BATCH_SIZE: 128
MAX_DEVICE_ROWS: 16
REMATERIALISE: true  # For rows of up to 1,024 tokens. With short ones, false is faster.
LEARNING_RATE: 2e-4
