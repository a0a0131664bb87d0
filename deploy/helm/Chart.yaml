apiVersion: v2
name: kvd
description: A KV-cache daemon for vLLM, on every node
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
