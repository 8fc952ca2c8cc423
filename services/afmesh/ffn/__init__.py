"""The FFN worker: one shard of the weights, and batches made of many senders' frames."""
