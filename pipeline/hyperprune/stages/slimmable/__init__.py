"""The entries of slimmable and contrastive backbones."""
