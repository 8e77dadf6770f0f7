"""From a request to what decode is given: token ids, units, sampling settings and a grammar.

renderer           does all the work on a request's text, with the modules below
text_workers       runs that work on a thread or in a worker process, and tries grammars
builder            adds a rendered request's media, to make a `Prompt`
chat_template      renders a conversation as text
tools_as_text      writes out tools and their calls for a template that knows nothing of them
gemma_template     makes up for the faults of Gemma 4's template, with gemma_tools
placeholders       finds where the images and videos go
expansion          replaces each placeholder with its item's units
tokenizer          tokenizes, so that a client's text never becomes a control token
prompt             the result: a plan, and the way from each unit's key to its pixels
pooling            the prompts of embeddings and of reranking
grammar            structured outputs and forced tool calls
sampling_defaults  fills in what the request leaves unset
"""
