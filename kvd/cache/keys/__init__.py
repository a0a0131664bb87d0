"""The keys of the entries, in flat arrays, and the hash table that finds an entry by its key."""
