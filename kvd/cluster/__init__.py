"""Membership: who the peers are, and the control connections to them."""
