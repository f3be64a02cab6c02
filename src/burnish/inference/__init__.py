"""onnxruntime's everyday interface. Importing it needs numpy only."""
