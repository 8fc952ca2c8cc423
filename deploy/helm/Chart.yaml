apiVersion: v2
name: afmesh
description: An LLM server that runs attention and the experts on separate workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
