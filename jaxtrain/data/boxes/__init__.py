"""Images with boxes round their objects, in COCO, VOC and YOLO layouts."""
