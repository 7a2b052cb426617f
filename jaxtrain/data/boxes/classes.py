"""The class names of COCO and Pascal VOC, and the category ids under which classes appear in result files."""

from ml_collections import ConfigDict

from jaxtrain.errors import UsageError


def _parse_names(text: str) -> list[str]:
    return [name.replace("_", " ") for name in text.split()]


COCO_CLASSES = _parse_names("""
    person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant stop_sign parking_meter bench
    bird cat dog horse sheep cow elephant bear zebra giraffe backpack umbrella handbag tie suitcase frisbee skis
    snowboard sports_ball kite baseball_bat baseball_glove skateboard surfboard tennis_racket bottle wine_glass cup fork
    knife spoon bowl banana apple sandwich orange broccoli carrot hot_dog pizza donut cake chair couch potted_plant bed
    dining_table toilet tv laptop mouse remote keyboard cell_phone microwave oven toaster sink refrigerator book clock
    vase scissors teddy_bear hair_drier toothbrush
""")
_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_IDS = [category_id for category_id in range(1, 91) if category_id not in _UNUSED_COCO_IDS]
VOC_CLASSES = _parse_names("""
    aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person pottedplant sheep
    sofa train tvmonitor
""")


def category_ids_for(names: list[str], categories: dict[int, str]) -> list[int]:
    """Returns each class's id in the data's `categories`, or 1, 2, ... if the data lacks any of the classes.

    Empty `names` stand for all of the data's classes.
    """
    if names in ([], list(categories.values())):
        return list(categories)
    id_by_name = {name: category_id for category_id, name in categories.items()}
    if all(name in id_by_name for name in names):
        return [id_by_name[name] for name in names]
    return list(range(1, len(names) + 1))


def check_class_ids(data: ConfigDict) -> None:
    """Raises `UsageError` unless `data.class_ids` is empty or has one distinct id for each of `data.classes`."""
    names, ids = data.classes, data.class_ids
    if names and ids and not len(names) == len(ids) == len(set(ids)):
        raise UsageError(
            f"data.classes has {len(names)} names, and data.class_ids must have as many distinct ids: {ids}."
        )
