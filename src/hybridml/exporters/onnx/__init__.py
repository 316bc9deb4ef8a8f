"""A model as an ONNX file, exported from its torch modules."""
