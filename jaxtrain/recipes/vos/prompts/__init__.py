"""What a user says about the objects of a video: masks, boxes and clicks, from flags and from files."""
