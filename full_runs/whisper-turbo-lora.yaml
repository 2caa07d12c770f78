# 10_whisper on Colab's one chip, with the 809 million weights frozen. Add TRAIN_DATA.
MODEL: openai/whisper-large-v3-turbo
ACCELERATOR: tpu
LORA_RANK: 32
REMATERIALISE: true
BATCH_SIZE: 32  # One chip cuts it to 16.
ACCUMULATION_STEPS: 4
MAX_DEVICE_ROWS: 4  # In each of those passes.
STEPS: 2000
EVALUATE_EVERY: 250
SPEC_AUGMENT: true
