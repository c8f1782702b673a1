"""Training and evaluation of any task. Nothing here knows of boxes or images."""
