"""The gateway: both public APIs, validation, media and routing. It imports no torch.

A request passes these stages in order:

api/         admits it and parses it, from HTTP or gRPC, into the values of `request`
prompt/      applies the chat template, tokenizes, and fills in the sampling defaults
media/       fetches and decodes its images and videos, and cuts them into units
fleet/       knows the encoder and decode pods, and which one should get what
generation/  runs it on a decode pod, supplies its units to encoders, and fails over
output/      turns its tokens into text and tool calls, which api/ sends to the client

`gateway` takes a request from one stage to the next, and `context` goes along with it. Long or
risky work is done in the processes of workers/. `memory` divides the gateway's memory, and
`accounts` says what each call holds of it. `main` puts the service together. Which stage may import
which is a contract in pyproject.toml.
"""
