# No access to the hub: the claim holds a downloaded model in its folder "smolvlm2".
model:
  name: /models/smolvlm2
  servedName: smolvlm2
  offline: true
  volume:
    persistentVolumeClaim: {claimName: models}
