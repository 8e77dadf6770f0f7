"""What `tectum batch` runs.

files   a file of requests, and the file of results that is also the record of what is done
folder  a request for each of a folder's files
table   their answers, as CSV or JSON Lines
jobs    either kind of input, as the command sees it
sender  sends requests, and tries again while the server is busy
"""
