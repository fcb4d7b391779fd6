"""LiteRT and ONNX Runtime, which run a converted model."""
