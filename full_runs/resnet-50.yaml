# 07_lyft_resnet on Kaggle's v5e-8. Add TRAIN_DATA, VALID_DATA and TEST_DATA.
MODEL: microsoft/resnet-50
ACCELERATOR: tpu
BATCH_SIZE: 128
MAX_DEVICE_ROWS: 16  # So on Colab's one chip, the batch is 16 rasters.
RASTER_SIZE: 224
PIXEL_SIZE: 0.5
HISTORY_FRAMES: 10  # 25 channels.
STEPS: 100000
EVALUATE_EVERY: 10000
AVERAGE_DECAY: 0.999
