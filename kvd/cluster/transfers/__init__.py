"""How the pieces of a pull get from one daemon's memory to another's. Nothing here knows the cache.

The holder answers a pull with a *grant*, which says where the pieces are. The puller reads them,
renews the grant meanwhile, and then finishes it. With `encrypt`, it reads batches of ciphertext
instead. With a daemon of release 0.1 there is no grant, and the holder sends tagged messages.

`sender.py` is the holder's side, and `receiver.py` the puller's.
"""
