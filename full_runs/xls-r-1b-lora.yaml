# 02_wav2vec2_ctc on Colab's one chip, with the billion weights frozen. Add TRAIN_DATA.
MODEL: facebook/wav2vec2-xls-r-1b
ACCELERATOR: tpu
LORA_RANK: 16
REMATERIALISE: true
BATCH_SIZE: 64
ACCUMULATION_STEPS: 8
MAX_DEVICE_ROWS: 8  # In each of those passes.
LEARNING_RATE: 5e-4
STEPS: 2000
EVALUATE_EVERY: 250
SPEC_AUGMENT: true
