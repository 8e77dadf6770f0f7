"""The encoder and decode pods: which there are, and which one gets what.

discovery     lists the pods' addresses, from Kubernetes
membership    keeps a pod for each address, and polls it
pods          what is known of one pod
decode_calls  how a request reaches a decode pod: in a shared stream, or in one of its own
tier          all the pods of one role, and waiting for one to be usable
rollout       which pods may be used while the weights are being changed
backlog       how long the encoders will take over the media that has been admitted
routing       picks among the usable pods, by cache affinity and load
"""
