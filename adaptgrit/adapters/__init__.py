"""The trainable parameters: LoRA, PiSSA, DoRA and the rows of new tokens."""
