"""The trainable parameters and their initialisation: LoRA, PiSSA, DoRA and the embedding rows of new tokens."""
