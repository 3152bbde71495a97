"""The training loop behind `train`, with its checkpoints, and the saving and loading of states."""
