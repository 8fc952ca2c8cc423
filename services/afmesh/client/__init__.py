"""Clients of a running mesh's HTTP API, for `afmesh chat`, `afmesh status` and `afmesh scale`."""
