# 02_wav2vec2_ctc on Kaggle's v5e-8. Add TRAIN_DATA.
MODEL: arijitx/wav2vec2-xls-r-300m-bengali  # For other languages: facebook/wav2vec2-xls-r-300m, at 3e-4.
ACCELERATOR: tpu
BATCH_SIZE: 128
MAX_DEVICE_ROWS: 16  # So on Colab's one chip, the batch is 16 clips.
LEARNING_RATE: 5e-5
STEPS: 10000
EVALUATE_EVERY: 500
SPEC_AUGMENT: true
AUGMENT_SPEED: 0.1
AUGMENT_GAIN_DB: 6
AUGMENT_NOISE: 0.1
