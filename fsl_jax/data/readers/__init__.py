"""Files in the forms that people have them -> listings of images by class, and pixels."""
