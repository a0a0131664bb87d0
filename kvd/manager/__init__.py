"""The cache manager: everything that local clients and peers do to the cache goes through it."""
