"""`afmesh doctor`: checks a host before it joins a mesh."""
