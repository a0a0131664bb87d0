"""The places behind the pool that blocks can come from, one folder each."""
