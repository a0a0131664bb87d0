"""With this directory on PYTHONPATH, Llama 4 serves text where torchvision is not installed."""

import sys
from types import SimpleNamespace

sys.modules["transformers.models.llama4.image_processing_llama4"] = SimpleNamespace(
    find_supported_resolutions=None, get_best_fit=None
)
