"""The methods that people use on grouped tables today, against which `fit` is scored."""
