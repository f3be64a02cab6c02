"""The domain ai.onnx.ml, in which scikit-learn, XGBoost, LightGBM and CatBoost models are exported.

The specification is vague in many places, above all about classifiers with two classes. Converters are written
against what onnxruntime does there, and so these definitions follow it.
"""
