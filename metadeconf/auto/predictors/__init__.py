"""The methods that `fit` can try. Each can fit, predict, and store and load itself."""
