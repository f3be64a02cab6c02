"""Runs programs that were written for onnxruntime on burnish, with no change to them."""

from burnish.inference.dropin.installation import install, uninstall

__all__ = ["install", "uninstall"]
