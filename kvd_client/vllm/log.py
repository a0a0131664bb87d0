"""The connector's logger. It lies under vLLM's, to get vLLM's handlers and format."""

import logging

log = logging.getLogger("vllm.kvd")
