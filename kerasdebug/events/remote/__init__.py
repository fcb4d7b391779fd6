"""Remote log directories. Writers and readers see only local folders.

A `Spool` takes what is written and uploads it, and a `Mirror` fetches what is to be read.
fsspec is imported only when a URL is given.
"""
