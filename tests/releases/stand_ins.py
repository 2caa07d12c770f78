"""Take the place of the network, inside a notebook's process."""

from pathlib import Path

CLASSIFIER = "runs/05_roberta_classifier/model"


def hub_with_one_model():
    """Give the stored classifier for any hub name."""
    from common.hub import downloads

    downloads.download = lambda *_: Path(CLASSIFIER).absolute()


def hub_and_no_wheels():
    from common.cli import wheels

    hub_with_one_model()
    wheels.download_lacking = lambda folder, python: None


def no_hub():
    import huggingface_hub

    def refuse(name, **options):
        raise AssertionError(f"The hub was asked for {name}.")

    huggingface_hub.snapshot_download = refuse
