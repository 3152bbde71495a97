"""What is stored and served: the fitted model, its files, and its predictions and explanations."""
