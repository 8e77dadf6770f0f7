"""SmolVLM (Idefics3) and SmolVLM2: a SigLIP tower on square tiles, and a Llama decoder."""
