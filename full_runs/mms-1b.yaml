# 02_wav2vec2_ctc on Kaggle's v5e-8. Only one language's adapter and head train. Add TRAIN_DATA.
MODEL: facebook/mms-1b-all
ADAPTER: ben  # An ISO 639-3 code. One that the model lacks starts a new adapter.
ACCELERATOR: tpu
REMATERIALISE: true
BATCH_SIZE: 64
MAX_DEVICE_ROWS: 8  # So on Colab's one chip, the batch is 8 clips.
LEARNING_RATE: 1e-3
NEW_HEAD_FACTOR: 1
STEPS: 2000
EVALUATE_EVERY: 200
