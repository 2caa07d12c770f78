import numpy as np
import tensorflow as tf

from common import paths
from common.motion import data, examples, raster, semantic_map, writer

SCENES = paths.samples("motion", "scenes")
SMALL = raster.Geometry(32, 2.0, 2)


def maker(zarr=SCENES / "validate.zarr", geometry=SMALL, **options):
    recipe = examples.Recipe(zarr, semantic_map.folder_for(zarr), geometry, **options)
    return examples.open_scenes(recipe)


def write_records(folder, workers=1, stride=60, **options):
    folder.mkdir(exist_ok=True)
    made = maker(stride=stride, **options)
    return writer.write(made, folder, shard_megabytes=0.1, workers=workers)


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def write_public(path, batch, *, validation):
    """Write examples as the public datasets have them, extra axes and all."""
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path), "GZIP") as file:
        for row, pose in enumerate(batch["world_from_agent"]):
            positions, seen = batch["target_positions"][row], batch["target_availabilities"][row]
            tensors = {"image": batch["image"][row][None], "target_positions": positions}
            tensors["target_availabilities"] = (seen * 255).astype("uint8")
            if validation:
                tensors["target_positions"] = (pose[:2, :2] @ positions.T).T.astype("float32")
                tensors |= {"target_availabilities": seen[None], "world_from_agent": pose[None]}
                tensors |= {name: batch[name][row] for name in ("timestamp", "track_id")}
                tensors["extent"] = np.ones(3, "float32")
            example = tf.train.Example()
            for name, tensor in tensors.items():
                stored = tf.io.serialize_tensor(tensor).numpy()
                example.features.feature[name].bytes_list.value.append(stored)
            file.write(example.SerializeToString())


def keys(batch):
    return list(zip(batch["timestamp"].tolist(), batch["track_id"].tolist(), strict=True))


def everything(source):
    return joined(data.batches(source, 7))
