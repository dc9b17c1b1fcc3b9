"""`merge --gguf`: runs llama.cpp's own tools, writes what serves the file, and checks it through llama.cpp."""
