"""Video to learn from: the user's pairs, or motion, blur and shake made from photographs and footage."""
