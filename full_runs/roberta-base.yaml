# 05_roberta_classifier on Kaggle's v5e-8. Add TRAIN_DATA.
MODEL: FacebookAI/roberta-base
ACCELERATOR: tpu
BATCH_SIZE: 128  # 16 rows a chip.
MAX_INPUT_TOKENS: 512
LEARNING_RATE: 3e-5
STEPS: 3000
EVALUATE_EVERY: 300
