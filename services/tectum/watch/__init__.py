"""What `tectum watch` runs.

sources   what SOURCE names, and how to open it
decoding  its frames, and their times
pictures  a frame as the JPEG that is sent
feed      the newest picture, from a thread that reopens the source when it drops
watcher   sends pictures and yields answers, over as many sessions as it takes
backoff   the pauses between attempts to reconnect
"""
