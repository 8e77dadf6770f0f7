"""Live sessions: a window of a camera's recent frames, which is kept prefilled for questions.

Decode knows nothing of sessions. Prefilling the window is an ordinary request, and a question is
another that begins with the same tokens. So an answer is exact, and survives the loss of a pod.
"""
