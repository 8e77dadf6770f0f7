"""From the images and videos that clients send to units, and from a unit back to its pixels.

processor   takes a request's media through all of the below
options     what the operator and the request ask for, and what can be refused unseen
sources/    gets an item's bytes: from a data: URL, the web or a local file
uploads     keeps uploaded files on encoder pods, and reads them back
pages       takes the chosen pages of an image's file, which may be a document
images      decodes an image and cuts it into units
pdf         draws a PDF's pages
video/      probes a video, samples and decodes its frames, and cuts them into units
fitting     thins a request's videos until its prompt fits the context
caches      remembers what decoding produced, and decodes on a miss
pixel_store keeps resized pixels for the encoders, in memory and then in a file
jobs        what the workers run
items       the plain values that pass between them
"""
