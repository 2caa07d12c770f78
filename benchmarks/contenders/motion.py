"""Drawing the same agents of a real scene, with the map. l5kit runs this under Python 3.8."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

SCENE, EVERY = "lyft/scenes/single_scene.zarr", 8
_CONFIG = {
    "model_params": {"history_num_frames": 10},
    "raster_params": {
        **{"raster_size": [224, 224], "pixel_size": [0.5, 0.5], "ego_center": [0.25, 0.5]},
        **{"map_type": "py_semantic", "filter_agents_threshold": 0.5},
        **{"semantic_map_key": "semantic_map/semantic_map.pb", "dataset_meta_key": "meta.json"},
        "disable_traffic_light_faces": False,
    },
}


def prepare(data: Path, scratch: Path) -> None:
    """List the agents, as each side names them."""
    maker = _maker(data)
    scene = maker.zarr[0]
    agents = [[int(row), *map(int, scene.key(row))] for row in maker.rows(0)[::EVERY]]
    (scratch / "agents").write_text(json.dumps(agents))


def ours(data: Path, scratch: Path) -> Any:
    """Read the scene again in every round, and make its examples."""
    agents, maker = json.loads((scratch / "agents").read_text()), _maker(data)

    def work() -> Any:
        maker._latest = None
        return sum(len(maker.example(0, row)["image"]) == 25 for row, _, _ in agents), None

    return work


def l5kit_(data: Path, scratch: Path) -> Any:
    """Do what its `AgentDataset` does for each item, with the scene already in memory."""
    import cv2
    import numpy as np
    from l5kit.data import ChunkedDataset, LocalDataManager
    from l5kit.rasterization import RenderContext, build_rasterizer
    from l5kit.sampling import generate_agent_sample

    cv2.setNumThreads(1)
    agents = json.loads((scratch / "agents").read_text())
    zarr = ChunkedDataset(str(data / SCENE)).open()
    arrays = zarr.frames[:], zarr.agents[:], zarr.tl_faces[:]
    rasteriser = build_rasterizer(_CONFIG, LocalDataManager(str(data / "lyft")))
    context = RenderContext(np.array([224, 224]), np.array([0.5, 0.5]), np.array([0.25, 0.5]))
    frames = {timestamp: at for at, timestamp in enumerate(arrays[0]["timestamp"].tolist())}

    def image(timestamp: int, track: int) -> Any:
        settings = context, 10, 1, 50, 1, 0.5, rasteriser
        return generate_agent_sample(frames[timestamp], *arrays, track, *settings)["image"]

    return lambda: (sum(image(*key).shape[-1] == 25 for _, *key in agents), None)


def _maker(data: Path) -> Any:
    import cv2

    from common.motion import examples, raster

    cv2.setNumThreads(1)
    return examples.Maker(examples.Recipe(data / SCENE, data / "lyft", raster.Geometry()))
