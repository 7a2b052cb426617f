"""Object detection data: images with bounding boxes, in the COCO, Pascal VOC and YOLO formats."""
