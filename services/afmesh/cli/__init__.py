"""The `afmesh` command."""
