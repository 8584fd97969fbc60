"""`make gpu-check`: what the tests cannot show without a GPU."""
