# 04_t5_text_to_text on Kaggle's v5e-8. Add TRAIN_DATA.
MODEL: google-t5/t5-base
ACCELERATOR: tpu
BATCH_SIZE: 128
MAX_DEVICE_ROWS: 16  # So on Colab's one chip, the batch is 16 rows.
REMATERIALISE: true  # For rows of up to 1,024 tokens. With short ones, false is faster.
LEARNING_RATE: 3e-4
