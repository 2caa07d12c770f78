# 05_roberta_classifier on Kaggle's v5e-8. Add TRAIN_DATA.
MODEL: FacebookAI/roberta-base
ACCELERATOR: tpu
BATCH_SIZE: 128
MAX_DEVICE_ROWS: 16  # So on Colab's one chip, the batch is 16 rows.
LEARNING_RATE: 3e-5
