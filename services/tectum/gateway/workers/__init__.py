"""The processes in which clients' input meets native code, so that a crash costs only its request.

job     what a piece of work is, and what it can ask of the gateway while it runs
pool    queues jobs fairly, reserves their memory, and stops those that overrun or are not wanted
zygote  the gateway's side of the process that forks workers, and of each worker
child   the other side: what those processes run

kept_memory  what a worker holds on to between two photos
"""
