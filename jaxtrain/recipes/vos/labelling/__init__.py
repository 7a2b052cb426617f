"""`--mode=label`: a teacher model turns raw footage into a data set that trains as it is."""
