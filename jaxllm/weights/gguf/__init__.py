"""llama.cpp's GGUF files, presented as the transformers model that they were made from. `source` is the way in."""
