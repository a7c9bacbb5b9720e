"""LoRA adapters: from PEFT's files to arrays that are laid out as the model's weights are."""
