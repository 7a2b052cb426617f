"""The classes of well-known data sets, and the ids that results give classes."""

from ml_collections import ConfigDict

from jaxtrain.errors import UsageError


def _names(text: str) -> list[str]:
    return [name.replace("_", " ") for name in text.split()]


COCO_CLASSES = _names("""
    person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant stop_sign parking_meter bench
    bird cat dog horse sheep cow elephant bear zebra giraffe backpack umbrella handbag tie suitcase frisbee skis
    snowboard sports_ball kite baseball_bat baseball_glove skateboard surfboard tennis_racket bottle wine_glass cup fork
    knife spoon bowl banana apple sandwich orange broccoli carrot hot_dog pizza donut cake chair couch potted_plant bed
    dining_table toilet tv laptop mouse remote keyboard cell_phone microwave oven toaster sink refrigerator book clock
    vase scissors teddy_bear hair_drier toothbrush
""")
COCO_IDS = [id for id in range(1, 91) if id not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
VOC_CLASSES = _names("""
    aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person pottedplant sheep
    sofa train tvmonitor
""")


def ids_of(names: list[str], categories: dict[int, str]) -> list[int]:
    """The data's own, unless the config names classes that it lacks."""
    if names in ([], list(categories.values())):
        return list(categories)
    ids = {name: id for id, name in categories.items()}
    return [ids[name] for name in names] if set(names) <= set(ids) else list(range(1, len(names) + 1))


def require_as_many_ids(data: ConfigDict) -> None:
    names, ids = data.classes, data.class_ids
    if names and ids and not len(names) == len(ids) == len(set(ids)):
        raise UsageError(
            f"data.classes has {len(names)} names, and data.class_ids must have as many distinct ids: {ids}."
        )
