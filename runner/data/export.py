"""Labels as a COCO file, with the ids that `runner eval --predictions` uses."""

from typing import Any

import numpy as np

from runner.data.labels import Labels


def as_coco(labels: Labels) -> dict[str, Any]:
    """COCO has no `difficult`, so such a box becomes a crowd region, as it does in the COCO scores."""
    image_ids = labels.image_ids.tolist()
    corners = labels.corners.astype(np.float64)
    columns = zip(
        np.repeat(labels.image_ids, np.diff(labels.starts)).tolist(),
        labels.class_ids.tolist(),
        np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1).tolist(),
        labels.areas.tolist(),
        (labels.crowd | labels.difficult).tolist(),
        strict=True,
    )
    return {
        "info": {},  # pycocotools copies this into results, and fails without it
        "licenses": [],
        "images": [
            {"id": image_id, "file_name": name, "width": width, "height": height}
            for image_id, name, (width, height) in zip(
                image_ids, labels.names.tolist(), labels.sizes.tolist(), strict=True
            )
        ],
        "annotations": [
            {
                "id": number,  # from 1: pycocotools takes a match to 0 for no match
                "image_id": image_id,
                "category_id": labels.category_ids[labels.classes[class_id]],
                "bbox": box,
                "area": area,
                "iscrowd": int(crowd),
            }
            for number, (image_id, class_id, box, area, crowd) in enumerate(columns, 1)
        ],
        "categories": [{"id": number, "name": name} for name, number in labels.category_ids.items()],
    }
