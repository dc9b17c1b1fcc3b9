"""Which rows are held out, and which a model has been trained on."""
