"""A PEFT LoRA, added to a built model and left unmerged. Nothing here needs peft."""
