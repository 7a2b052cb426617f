"""ImageNet networks up to stride 16, with torchvision's tensor names and frozen BatchNorm."""
