# 05_roberta_classifier on either host, with the decoder frozen in bfloat16. Add TRAIN_DATA.
MODEL: Qwen/Qwen2.5-1.5B
ACCELERATOR: tpu
LORA_RANK: 16
REMATERIALISE: true
BATCH_SIZE: 32
MAX_DEVICE_ROWS: 4  # So on Colab's one chip, the batch is 4 rows.
LEARNING_RATE: 2e-4
EPOCHS: 1
