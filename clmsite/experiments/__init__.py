"""Compares policies on a share of a tenant's traffic."""
