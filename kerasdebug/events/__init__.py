"""The stored format, its writer and its reader. Imports neither Keras nor a backend."""
