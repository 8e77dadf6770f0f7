apiVersion: 1
providers:
  - {name: tectum, type: file, options: {path: /dashboards}}
