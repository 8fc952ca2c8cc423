"""The registry: members, their leases, and which FFN worker holds which shard."""
