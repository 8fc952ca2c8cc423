"""The registry: members, their leases, which FFN worker holds which shard, and each shard's experts."""
