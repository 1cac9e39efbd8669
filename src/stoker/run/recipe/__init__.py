"""`stoker train`: from a config to its recipe, and to the folder in which that runs."""
