"""The com.microsoft operators that onnxruntime's optimiser and quantiser write, in terms of the standard ones."""
