"""Puts the library's ops into a Hugging Face model. Importing this imports PyTorch and transformers."""

from opgen.runtime import versions

versions.require("transformers")

from opgen.transformers.patching import Report, patch  # noqa: E402

__all__ = ["Report", "patch"]
