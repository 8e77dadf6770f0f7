apiVersion: v2
name: tectum
description: A server for vision-language models that answers or refuses, and never hangs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
