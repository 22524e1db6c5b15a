"""The model in PyTorch. `deeppipe export` copies these files into a folder that needs them."""
