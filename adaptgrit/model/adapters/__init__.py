"""What is trained on top of the base: LoRA, PiSSA and DoRA adapters, and the rows of new tokens."""
